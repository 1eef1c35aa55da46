"""Files that today's PyTorch on a CPU does not write by itself, made by bending its own writer or output."""

import io
import pickle
import struct
import types
import zipfile


class Call:
    """Pickles as a call of `function`, without making it."""

    def __init__(self, function, *arguments, state=None):
        self.reduced = (function, arguments, state)

    def __reduce__(self):
        return self.reduced


def entries(archive):
    with zipfile.ZipFile(io.BytesIO(archive)) as source:
        return {name: source.read(name) for name in source.namelist()}


def zipped(members, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def with_entry(archive, name, data):
    """A `saved` checkpoint with one entry replaced, or removed if `data` is None."""
    members = entries(archive)
    del members[f"archive/{name}"]
    return zipped(members if data is None else members | {f"archive/{name}": data})


def safetensors_file(header, data):
    return struct.pack("<Q", len(header)) + header + data


class _Python2Pickler(pickle._Pickler):
    """Writes text and bytes alike as Python 2's `str`, and an OrderedDict as a list of pairs."""

    def save(self, value, save_persistent_id=True):
        if type(value) in (str, bytes):
            data = value.encode() if isinstance(value, str) else value
            short = len(data) < 256
            self.write(pickle.SHORT_BINSTRING if short else pickle.BINSTRING)
            self.write(struct.pack("<B" if short else "<i", len(data)) + data)
        elif type(value).__name__ == "OrderedDict":
            self.save_reduce(type(value), ([list(pair) for pair in value.items()],))
        else:
            super().save(value, save_persistent_id)


# For `torch.save(..., pickle_module=python2_pickle)`.
python2_pickle = types.SimpleNamespace(
    __name__="pickle",
    Pickler=_Python2Pickler,
    dump=lambda value, file, protocol: _Python2Pickler(file, protocol).dump(value),
)
