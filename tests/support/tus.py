"""The requests of tus 1.0, one at a time."""

from .client import ok

TUS = {"Tus-Resumable": "1.0.0"}
APPEND = TUS | {"Content-Type": "application/offset+octet-stream"}


def begin(server, size):
    """A new upload's id."""
    created = ok(server.post("/v1/uploads", headers=TUS | {"Upload-Length": str(size)}), 201)
    return created.headers["Location"].removeprefix("/v1/uploads/")


def append(server, upload, offset, data):
    return server.patch(f"/v1/uploads/{upload}", data=data, headers=APPEND | {"Upload-Offset": str(offset)})


def look_up(server, upload):
    return server.head(f"/v1/uploads/{upload}", headers=TUS)


def offset(server, upload):
    return int(ok(look_up(server, upload)).headers["Upload-Offset"])
