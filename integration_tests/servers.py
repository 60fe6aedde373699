"""Throwaway servers on loopback, for tests and benchmarks. Each is a context manager."""

import glob
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

HOST = "127.0.0.1"
START_SECONDS = 60
MEMORY = "/dev/shm"


class NotInstalledError(RuntimeError):
    """A server's program is not on this machine."""


def find_program(name):
    # Debian keeps PostgreSQL's server programs, and PgBouncer, off an ordinary user's PATH.
    debian = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
    folders = [os.environ.get("POSTGRES_BIN"), *debian, *os.get_exec_path(), "/usr/sbin"]
    path = shutil.which(name, path=os.pathsep.join(filter(None, folders)))
    if path is None:
        raise NotInstalledError(f"{name} is not installed")
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


class Server:
    """A free port and a scratch folder. Leaving the context undoes all that `_start` did."""

    refuses_root = True
    parent_folder = None

    def __enter__(self):
        with ExitStack() as self._cleanup:
            self.port = free_port()
            prefix = f"{type(self).__name__.lower()}-"
            self.folder = Path(tempfile.mkdtemp(prefix=prefix, dir=self.parent_folder))
            self._cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)
            self._log = self.folder / "log"
            self._output = self._cleanup.enter_context(self._log.open("ab"))
            self._options = {"cwd": self.folder, "stdout": self._output, "stderr": self._output}
            if self.refuses_root and os.geteuid() == 0:
                shutil.chown(self.folder, "nobody")
                self._options["user"] = "nobody"
            self._start()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._cleanup.close()

    def _start(self):
        raise NotImplementedError

    def _run(self, program, *args):
        if subprocess.run([find_program(program), *args], **self._options).returncode:
            raise RuntimeError(f"{program} failed:\n{self._log.read_text()}")

    def _serve(self, program, *args, env=None):
        process = subprocess.Popen([find_program(program), *args], env=env, **self._options)
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)
        deadline = time.monotonic() + START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                if self._is_ready():
                    return
            time.sleep(0.05)
        raise RuntimeError(f"{program} did not start:\n{self._log.read_text()}")

    def _is_ready(self):
        with socket.create_connection((HOST, self.port), timeout=1):
            return True


class Postgres(Server):
    """A new UTF-8 cluster with default durability, which trusts every local user."""

    settings = _copying = ""

    def _start(self):
        self.url = self._url("postgres")
        self._create()
        with (self.folder / "data" / "postgresql.conf").open("a") as settings:
            settings.write(
                f"listen_addresses = '{HOST}'\nport = {self.port}\n"
                f"unix_socket_directories = ''\nmax_connections = 200\n{self.settings}"
            )
        self._control("start")
        self._cleanup.callback(self.kill)

    def _create(self):
        options = "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"
        self._run("initdb", "-D", "data", *options)

    def kill(self):
        """Stop as in a crash: with no checkpoint, and without waiting for a standby."""
        if (self.folder / "data" / "postmaster.pid").exists():
            self._control("stop", "--mode=immediate")

    def restart(self):
        """Close every connection, and return once the server accepts new ones."""
        self._control("restart", "--mode=fast")

    def create_database(self, template=None):
        """Return the URL of a new database: an empty one, or a copy of the one at `template`."""
        name = f"db_{uuid.uuid4().hex}"
        source = urlsplit(template).path[1:] if template else "template1"
        self._execute(f"CREATE DATABASE {name} TEMPLATE {source} {self._copying}")
        return self._url(name)

    def drop_database(self, url):
        self._execute(f"DROP DATABASE {urlsplit(url).path[1:]} WITH (FORCE)")

    def _url(self, database):
        return f"postgresql://postgres@{HOST}:{self.port}/{database}"

    def _control(self, *args):
        self._run("pg_ctl", "-D", "data", "--wait", *args)

    def _execute(self, statement):
        import psycopg

        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchone()[0] if cursor.description and cursor.rowcount else None

    def _set(self, name, value):
        self._execute(f"ALTER SYSTEM SET {name} = '{value}'")
        self._control("reload")

    def _wait_for(self, query):
        deadline = time.monotonic() + START_SECONDS
        while not self._execute(query):
            assert time.monotonic() < deadline, query
            time.sleep(0.05)


class VolatilePostgres(Postgres):
    """A cluster that would not survive a power cut. Its files are in memory, if there is room."""

    settings = (
        "fsync = off\nfull_page_writes = off\nwal_level = minimal\nmax_wal_senders = 0\n"
        "max_wal_size = 128MB\nshared_buffers = 32MB\n"
    )

    def __init__(self):
        if os.path.isdir(MEMORY) and shutil.disk_usage(MEMORY).free > 2 << 30:
            self.parent_folder = MEMORY

    def _start(self):
        super()._start()
        if int(self._execute("SHOW server_version_num")) >= 150000:
            self._copying = "STRATEGY FILE_COPY"  # It takes checkpoints, which cost nothing here.


class Standby(Postgres):
    """A streaming copy of a running `Postgres`."""

    def __init__(self, primary):
        self._primary = primary

    def _create(self):
        source = f"--dbname={self._primary.url}"
        self._run("pg_basebackup", source, "-D", "data", "-R", "--checkpoint=fast", "--no-sync")

    def make_synchronous(self):
        self._primary._set("synchronous_standby_names", "*")
        self._primary._wait_for("SELECT sync_state = 'sync' FROM pg_stat_replication")

    def fall_behind(self):
        """Take all that the primary has committed, and nothing after it."""
        position = self._primary._execute("SELECT pg_current_wal_flush_lsn()")
        self._wait_for(f"SELECT pg_last_wal_replay_lsn() >= '{position}'")
        self._set("primary_conninfo", "")
        self._primary._wait_for("SELECT count(*) = 0 FROM pg_stat_replication")

    def promote(self):
        self._control("promote")


class PgBouncer(Server):
    """A pooler in transaction mode, in front of every database of a running `Postgres`."""

    def __init__(self, postgres):
        self._postgres = postgres

    def _start(self):
        self.url = self.url_for(self._postgres.url)
        (self.folder / "users.txt").write_text('"postgres" ""\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={HOST} port={self._postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users.txt\npool_mode = transaction\n"
            # Handing out connections in turn exposes code that relies on session state.
            "server_round_robin = 1\nmax_client_conn = 500\n"
        )
        self._serve("pgbouncer", "pgbouncer.ini")

    def url_for(self, url):
        """Return the URL that reaches the same database through the pooler."""
        return urlsplit(url)._replace(netloc=f"postgres@{HOST}:{self.port}").geturl()


class Minio(Server):
    """An empty S3 server. `env` holds the variables that point a default boto3 client at it."""

    refuses_root = False
    access_key = "test-access-key"
    secret_key = "test-secret-key"

    def _start(self):
        self.endpoint = f"http://{HOST}:{self.port}"
        self.env = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        settings = {
            "HOME": str(self.folder),
            "MINIO_ROOT_USER": self.access_key,
            "MINIO_ROOT_PASSWORD": self.secret_key,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        address = f"{HOST}:{self.port}"
        self._serve("minio", "server", "data", "--address", address, env=os.environ | settings)

    def client(self, **options):
        """Return a boto3 client for this server; `options` go to `boto3.client`."""
        import boto3

        defaults = {
            "aws_access_key_id": self.access_key,
            "aws_secret_access_key": self.secret_key,
            "region_name": "us-east-1",
        }
        return boto3.client("s3", endpoint_url=self.endpoint, **defaults | options)

    def _is_ready(self):
        connection = HTTPConnection(HOST, self.port, timeout=1)
        try:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        finally:
            connection.close()


@contextmanager
def serving_asgi(app, port=0, **config):
    """Serves the app from a thread, and gives its port."""
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", **config))
    with socket.create_server((HOST, port)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        while thread.is_alive() and not server.started:
            time.sleep(0.01)
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()
