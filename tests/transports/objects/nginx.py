"""A real nginx on loopback, which serves one folder by http and by https."""

import getpass
import shutil
import socket
import subprocess
import time
from pathlib import Path

PROGRAM = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")

CONFIGURATION = """
daemon off;
user {user};
pid nginx.pid;
worker_processes 1;
events {{ worker_connections 2048; }}
http {{
    access_log access.log;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
    uwsgi_temp_path tmp; scgi_temp_path tmp;
    sendfile on;
    server {{
        listen 127.0.0.1:{port};
        listen 127.0.0.1:{tls_port} ssl;
        ssl_certificate {certificate};
        ssl_certificate_key {key};
        ssl_protocols TLSv1.2 TLSv1.3;
        root {root};
        location /no-ranges/ {{ alias {root}/; max_ranges 0; }}
        location /no-etag/ {{ alias {root}/; etag off; }}
        location /gzip/ {{ alias {root}/; gzip on; gzip_types *; }}
        location /get-only/ {{ alias {root}/; if ($request_method != GET) {{ return 403; }} }}
    }}
}}
"""


def free_port():
    """Return a port for a server that sets SO_REUSEADDR, as all of ours do.

    It is left in TIME_WAIT, so that for a minute the kernel gives it to no other test.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()  # The side that closes first is the one that waits.
        return listener.getsockname()[1]


def make_certificate(folder, name="IP:127.0.0.1"):
    """Return the files of a self-signed certificate for a name, and of its key."""
    certificate, key = Path(folder, "certificate.pem"), Path(folder, "key.pem")
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=gpuio"
    names = ["-addext", f"subjectAltName={name}"]
    files = ["-out", certificate, "-keyout", key]
    subprocess.run(
        ["openssl", "req", *options.split(), *names, *files], check=True, capture_output=True
    )
    return certificate, key


class Nginx:
    """Serves `root` at `url` and `tls_url`. See CONFIGURATION for the prefixes that misbehave."""

    def __init__(self, folder, root):
        self.certificate, key = make_certificate(folder)
        port, tls_port = free_port(), free_port()
        self.url, self.tls_url = f"http://127.0.0.1:{port}", f"https://127.0.0.1:{tls_port}"
        settings = {"port": port, "tls_port": tls_port, "certificate": self.certificate, "key": key}
        text = CONFIGURATION.format(user=getpass.getuser(), root=root, **settings)
        Path(folder, "nginx.conf").write_text(text)
        log = Path(folder, "error.log")
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [PROGRAM, "-p", folder, "-c", "nginx.conf", "-e", log], stdout=output, stderr=output
            )
        while not Path(folder, "nginx.pid").exists():
            assert self.process.poll() is None, log.read_text()
            time.sleep(0.01)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()
