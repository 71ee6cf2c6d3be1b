"""The Secret with which a deployment's frontends and sidecars know each other. It is made once."""

from base64 import b64encode
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from tokenyard_api.options import LINK_TLS_FILES, LINK_TLS_NAME
from tokenyard_api.resource import InferenceDeployment
from tokenyard_operator.render.names import Json, link_secret_name, metadata

_LIFETIME = timedelta(days=100 * 365)


def link_secret(resource: InferenceDeployment) -> Json:
    """The authority signs one certificate, which both ends present, and its key is then forgotten."""
    authority_key, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    # Unique, so that two authorities in one `ca.crt` are told apart while one replaces the other.
    issuer = _name(f"tokenyard-{x509.random_serial_number():x}")
    authority = _draft(issuer, issuer, authority_key, is_authority=True)
    usages = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
    certificate = (
        _draft(_name(LINK_TLS_NAME), issuer, key, is_authority=False)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(LINK_TLS_NAME)]), critical=False)
        .add_extension(usages, critical=False)
    )
    files = (
        *(
            c.sign(authority_key, hashes.SHA256()).public_bytes(Encoding.PEM)
            for c in (authority, certificate)
        ),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": metadata(resource, link_secret_name(resource)),
        "type": "kubernetes.io/tls",
        "data": {name: b64encode(pem).decode() for name, pem in zip(LINK_TLS_FILES, files, strict=True)},
    }


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _draft(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, is_authority: bool
) -> x509.CertificateBuilder:
    # A node's clock may be behind.
    start = datetime.now(UTC) - timedelta(days=1)
    return x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), start, start + _LIFETIME
    ).add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
