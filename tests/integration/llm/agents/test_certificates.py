import os
import subprocess
import sys

PROGRAM = """
import asyncio, ssl, sys
from headrace.llm.agents.certificates import defer_certificates

bundle, key = sys.argv[1:]
defer_certificates()
trusting = ssl.create_default_context(cafile=bundle)
count = super(ssl.SSLContext, trusting).cert_store_stats  # which does not load the bundle
print(count()["x509"])


async def main():
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(key)
    server = await asyncio.start_server(lambda *_: None, "127.0.0.1", 0, ssl=serving)
    address = server.sockets[0].getsockname()
    for context in (trusting, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)):
        try:
            await asyncio.open_connection(*address, ssl=context, server_hostname="localhost")
            print("trusted")
        except ssl.SSLCertVerificationError:
            print("refused")


asyncio.run(main())
print(count()["x509"])
"""


def test_a_bundle_is_parsed_at_the_first_connection_and_only_its_context_trusts_it(tmp_path):
    key, certificate, bundle = (tmp_path / name for name in ("key", "certificate", "bundle"))
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    key.write_text(key.read_text() + certificate.read_text())
    bundle.write_text(certificate.read_text() * 100)
    (tmp_path / "temporary").mkdir()
    said = subprocess.check_output(
        [sys.executable, "-c", PROGRAM, bundle, key],
        env=os.environ | {"TMPDIR": str(tmp_path / "temporary")},
        text=True,
    )
    assert said.split() == ["0", "trusted", "refused", "1"]
