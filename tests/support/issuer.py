"""A stand-in for a CI platform's OpenID Connect issuer, on loopback."""

import base64
import contextlib
import hmac
import json
import time
import uuid

from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa, utils
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from .stand_in import answering

DISCOVERY = "/.well-known/openid-configuration"


def encoded(value):
    """Bytes, or anything else as JSON, in base64url."""
    raw = value if isinstance(value, bytes) else json.dumps(value).encode()
    return base64.urlsafe_b64encode(raw).rstrip(b"=").decode()


class Key:
    def __init__(self, algorithm="ES256"):
        self.id, self.algorithm = uuid.uuid4().hex, algorithm
        is_rsa = algorithm == "RS256"
        self.private = rsa.generate_private_key(65537, 2048) if is_rsa else ec.generate_private_key(ec.SECP256R1())

    def jwk(self):
        public = self.private.public_key().public_numbers()
        if self.algorithm == "RS256":
            fields = {"kty": "RSA", "n": encoded(public.n.to_bytes(256)), "e": encoded(public.e.to_bytes(3))}
        else:
            x, y = (encoded(number.to_bytes(32)) for number in (public.x, public.y))
            fields = {"kty": "EC", "crv": "P-256", "x": x, "y": y}
        return fields | {"kid": self.id, "alg": self.algorithm, "use": "sig"}

    def sign(self, claims, **header):
        """A JWT. With `alg="HS256"`, its secret is the public key, which anyone has."""
        header = {"typ": "JWT", "alg": self.algorithm, "kid": self.id} | header
        message = f"{encoded(header)}.{encoded(claims)}".encode()
        if header["alg"] == "none":
            signature = b""
        elif header["alg"] == "HS256":
            public = self.private.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
            signature = hmac.digest(public, message, "sha256")
        elif self.algorithm == "RS256":
            signature = self.private.sign(message, padding.PKCS1v15(), SHA256())
        else:
            pair = utils.decode_dss_signature(self.private.sign(message, ec.ECDSA(SHA256())))
            signature = b"".join(number.to_bytes(32) for number in pair)
        return f"{message.decode()}.{encoded(signature)}"


class Issuer(contextlib.ExitStack):
    """Publishes `keys`, and notes each path in `asked`. An entry of `faults` replaces the answer for its path."""

    def __init__(self, algorithm="ES256"):
        super().__init__()
        self.keys, self.asked, self.faults = [Key(algorithm)], [], {}
        self.url = self.enter_context(answering(self._respond))
        self.discovery = {"issuer": self.url, "jwks_uri": f"{self.url}/keys"}

    def _respond(self, request, _):
        self.asked.append(request.path)
        value = self.discovery if request.path == DISCOVERY else {"keys": [key.jwk() for key in self.keys]}
        return self.faults.get(request.path, (200, value))

    def claims(self, **claims):
        """The claims of a new token. One that is None is left out."""
        now = int(time.time())
        usual = {"iss": self.url, "aud": "statehouse", "iat": now, "nbf": now, "exp": now + 300}
        usual["jti"] = uuid.uuid4().hex
        return {name: value for name, value in (usual | claims).items() if value is not None}

    def token(self, **claims):
        return self.keys[0].sign(self.claims(**claims))
