"""Hooks for Schemathesis, which loads this file in a folder that holds `checkpoint.pt`."""

from pathlib import Path

import schemathesis

schemathesis.serializer.alias("application/offset+octet-stream", "application/octet-stream")


@schemathesis.hook
def before_call(context, case, kwargs):
    """Random bytes are never a checkpoint, so raw publishes get a real one, and their parameters take effect."""
    if case.path == "/v1/webhooks" and isinstance(case.body, dict):
        # The server refuses this by its address alone, so it never looks up or reaches a made-up host.
        case.body["url"] = "http://127.0.0.1/"
    elif case.media_type == "application/octet-stream":
        case.body = Path("checkpoint.pt").read_bytes()
