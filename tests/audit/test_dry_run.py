"""A short audit sees the user's files, reads back what it writes, and changes nothing."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from conformance._audit.dry_run.overlay import LARGE
from support import CLONE, COMMAND, conformance, python_for

SCRIPTS = CLONE / "tests" / "scripts"
TRAINS = """
import torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def step():
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
"""


def state_of(folder):
    """Everything about each entry that reading leaves alone."""
    found = {}
    for path in [folder, *folder.rglob("*")]:
        about = path.lstat()
        data = path.read_bytes() if path.is_file() and not path.is_symlink() else None
        found[path] = about.st_ino, about.st_mode, about.st_mtime_ns, about.st_ctime_ns, data
    return found


@pytest.fixture
def project(tmp_path):
    """A finished run."""
    folder = tmp_path / "project"
    for name in ("run/old/last.pt", "run/log", "last.pt", "a/b/log"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"the user's {name}")
    (folder / "empty").mkdir()
    (folder / "link").symlink_to("run/old")
    (folder / "a" / "up").symlink_to("../last.pt")
    return folder


def dry(folder, code, *options, **variables):
    """Audit `code`, which needs no framework. It must end well, and `folder` stay as it is."""
    script = folder.parent / "script.py"
    script.write_text(f"import os, pathlib, sys\n{textwrap.dedent(code)}\nprint('the end')")
    before = state_of(folder)
    words = ["audit", "--python", sys.executable, *options, script]
    result = conformance(*words, cwd=folder, **variables)
    assert state_of(folder) == before
    assert result.stdout.endswith("the end\n"), result.stderr
    return result.stdout.splitlines()[:-1]


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(x, marks=pytest.mark.slow) for x in range(4, 60))]
)
def test_any_change_has_the_outcome_that_it_has_on_a_real_copy(project, seed):
    script, before = SCRIPTS / "file_operations.py", state_of(project)
    words = [script, str(seed), str(40 * (1 + seed % 4))]
    copy = shutil.copytree(project, project.with_name("copy"), symlinks=True)
    real = subprocess.check_output([sys.executable, *words], cwd=copy, text=True)
    result = conformance("audit", "--python", sys.executable, *words, cwd=project)
    assert result.stdout.splitlines() == real.splitlines(), result.stderr
    assert state_of(project) == before


def test_native_code_and_child_processes_are_redirected_too(project):
    subprocess.run(["cp", shutil.which("echo"), project / "tool"], check=True)
    code = """
        import ctypes, mmap, sqlite3, subprocess, multiprocessing, socket, tempfile, threading
        subprocess.run("mkdir -p out/x && cp -a run out/x && echo more >>last.pt && rm -r run a"
                       " && cp tool out/tool && out/tool ran && tar cf out.tar out",
                       shell=True, check=True)
        print(open("last.pt").read().strip(), open("out/x/run/log").read(), os.path.exists("run"))
        with sqlite3.connect("runs.db") as database:
            database.execute("create table runs as select 7")
        print(sqlite3.connect("runs.db").execute("select * from runs").fetchall())
        with open("tool", "r+b") as file, mmap.mmap(file.fileno(), 0) as view:
            view[:2] = b"no"
        print(open("tool", "rb").read(2), ctypes.CDLL(None).remove(b"last.pt"))
        for kind in (multiprocessing.get_context("fork").Process, threading.Thread):
            worker = kind(target=pathlib.Path("empty", kind.__name__).touch)
            worker.start(); worker.join()
        print(sorted(os.listdir("empty")))
        server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
        server.bind("out/socket"); server.listen(); client.connect("out/socket")
        with tempfile.TemporaryFile(dir=".") as unnamed:
            unnamed.write(b"x")
    """
    assert dry(project, code) == [
        "ran",
        "the user's last.ptmore the user's run/log False",
        "[(7,)]",
        "b'no' 0",
        "['ForkProcess', 'Thread']",
    ]


def test_no_second_name_of_a_file_leads_to_the_real_one(project):
    code = """
        def overwrite(path):
            pathlib.Path(path).write_text("new")
        os.link("last.pt", "hard"); overwrite("hard")
        os.symlink(os.path.abspath("run/log"), "soft"); overwrite("soft")
        reader = os.open("a/b/log", os.O_RDONLY)
        os.fchmod(reader, 0); os.utime(reader, (1, 1)); overwrite(f"/proc/self/fd/{reader}")
        overwrite("/proc/self/cwd/link/last.pt")
        os.chmod("empty", 0o700); os.utime("run", (1, 1))
        os.close(os.open("last.pt", os.O_RDONLY | os.O_TRUNC))
        names = "hard", "run/log", "a/b/log", "run/old/last.pt", "last.pt"
        print(*(open(x).read() for x in names))
    """
    assert dry(project, code) == ["new new new new "]


def test_a_writer_that_cannot_be_redirected_fails(project):
    code = """
        import ctypes, errno, struct
        libc = ctypes.CDLL(None, use_errno=True)
        how = struct.pack("QQQ", os.O_WRONLY | os.O_TRUNC, 0, 0)
        openat2, io_uring_setup = (437, -100, b"last.pt", how, 24), (425, 1, bytes(120))
        for call in (openat2, io_uring_setup):
            print(libc.syscall(*call), errno.errorcode[ctypes.get_errno()])
    """
    assert dry(project, code) == ["-1 ENOSYS"] * 2


def test_a_large_file_is_copied_only_for_a_change_in_place(project, tmp_path):
    """Under a limit on the size of new files, which is also how a full disk looks."""
    (scratch := tmp_path / "scratch").mkdir()
    for name in ("big", "run/old/big", "replaced"):
        (project / name).write_bytes(bytes(LARGE + 1))
    code = """
        import os, pathlib, shutil
        os.rename("big", "moved"); os.rename("run", "earlier"); os.link("moved", "best")
        os.chmod("moved", 0o600); pathlib.Path("moved").touch()
        open("replaced", "wb").close()
        print(len(open("earlier/old/big", "rb").read()), os.path.getsize("best"))
        shutil.rmtree("earlier")
        print("so far, so good", flush=True)
        open("moved", "ab")
    """
    (script := tmp_path / "script.py").write_text(textwrap.dedent(code))
    limited = ["sh", "-c", f'ulimit -f 8192; TMPDIR={scratch} exec "$@"', "sh", *COMMAND]
    words, before = [*limited, "audit", "--python", sys.executable, script], state_of(project)
    result = subprocess.run(words, cwd=project, capture_output=True, text=True)
    assert result.stdout == f"{LARGE + 1} {LARGE + 1}\nso far, so good\n"
    assert (result.returncode, "Set TMPDIR" in result.stderr) == (2, True)
    assert state_of(project) == before
    assert not list(scratch.iterdir())


def test_a_script_that_empties_the_temporary_folder_does_not_wreck_the_audit(project, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    code = """
        import shutil
        open("last.pt", "w").write("new")
        shutil.rmtree(os.environ["TMPDIR"], ignore_errors=True)
        print(open("last.pt").read())
    """
    assert dry(project, code, TMPDIR=scratch) == ["new"]


def test_a_new_working_folder_has_its_usual_name(project):
    code = "os.makedirs('run/new/deep'); os.chdir('run/new/deep'); print(os.getcwd())\n"
    code += "print(open('../../log').read())"
    assert dry(project, code) == [f"{project}/run/new/deep", "the user's run/log"]


def test_a_long_listing_of_a_changed_folder_is_whole(project):
    for number in range(3000):
        (project / "empty" / f"image-{number:030}.png").touch()
    code = """
        open("empty/index", "w").close()
        os.remove(f"empty/image-{7:030}.png")
        names = os.listdir("empty")
        print(len(names), len(set(names)), "index" in names)
    """
    assert dry(project, code) == ["3000 3000 True"]


def test_keep_holds_what_was_written_and_never_replaces_a_file(project, tmp_path):
    code = f"""
        open("run/log", "a").write(" and more")
        os.rename("run", "moved"); os.makedirs("new/deep"); open("new/deep/x", "w").write("x")
        open("gone", "w").close(); os.remove("gone")
        open({str(tmp_path / "outside")!r}, "w").write("far")
    """
    dry(project, code, "--keep", kept := tmp_path / "kept")
    files = {str(x.relative_to(kept)): x.read_text() for x in kept.rglob("*") if x.is_file()}
    assert files == {
        "moved/log": "the user's run/log and more",
        "new/deep/x": "x",
        f"_root{tmp_path}/outside": "far",
    }
    assert not (tmp_path / "outside").exists()
    for options, message in ((["--keep", "run"], "in use"), (["--keep", "x", "--every", 2], "dry")):
        result = conformance("audit", *options, tmp_path / "script.py", cwd=project)
        assert (result.returncode, result.stdout) == (2, "")
        assert message in result.stderr


def test_caches_are_added_to_but_nothing_in_or_beside_them_is_changed(project, tmp_path):
    home, scratch, kernels = tmp_path / "home", tmp_path / "scratch", tmp_path / "kernels"
    old = [scratch / "out/last.pt", scratch / "hub/old", kernels / "old", home / "notes"]
    for path in old:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("old")
    shared = [home / ".cache/torch/hub/w.pth", scratch / "hub/blob", kernels / "k/k.so"]
    shared += [scratch / "models--a--b/blobs/1"]
    private = [scratch / "out/step-3.pt", home / ".cache/mine/last.pt"]
    memory = Path("/dev/shm", f"dry-run-{os.getpid()}")
    code = f"""
        import shutil, tempfile
        for path in map(pathlib.Path, {list(map(str, [*old, *shared, *private, memory]))}):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_name("partial-" + path.name).write_text("new")
            path.with_name("partial-" + path.name).replace(path)
            assert path.read_text() == "new"
        os.rename(tempfile.mkstemp()[1], {str(scratch / "hub/moved")!r})
    """
    variables = {"HF_HOME": scratch, "TRITON_CACHE_DIR": kernels, "TORCH_EXTENSIONS_DIR": "."}
    dry(project, code + "    open('new', 'w')", HOME=home, **variables)
    found = {
        x: x.read_text() for y in (home, scratch, kernels) for x in y.rglob("*") if x.is_file()
    }
    moved = {scratch / "hub/moved": ""}
    assert found == dict.fromkeys(old, "old") | dict.fromkeys(shared, "new") | moved
    assert not memory.exists()


def test_trackers_are_turned_off_only_in_a_dry_run(project):
    code = (
        "print(*map(os.environ.get, ['WANDB_MODE', 'COMET_START_ONLINE', 'MLFLOW_TRACKING_URI']))"
    )
    theirs = {"WANDB_MODE": "online", "COMET_START_ONLINE": 1, "MLFLOW_TRACKING_URI": "databricks"}
    assert dry(project, code, **theirs)[0].startswith("disabled 0 file:///")
    assert dry(project, "print(os.environ['MLFLOW_ALLOW_FILE_STORE'])", **theirs) == ["true"]
    assert dry(project, code, "--every", 1, **theirs) == ["online 1 databricks"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_an_audit_that_is_killed_changes_nothing_and_leaves_no_process(project, tmp_path, number):
    (script := tmp_path / "script.py").write_text(
        "import os, subprocess\n"
        "subprocess.Popen('while :; do echo x >last.pt; sleep 0.01; done', shell=True,"
        " start_new_session=True)\n"
        "os.rename('run', 'moved'); print('ready', flush=True)\n"
        "while True: open('moved/log', 'w').close()\n"
    )
    before, words = state_of(project), ["audit", "--python", sys.executable, script]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [*COMMAND, *words],
        cwd=project,
        env=environment,
        stdout=subprocess.PIPE,
        # A shell may have started the tests with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as audit:
        assert audit.stdout.readline() == b"ready\n"
        started = psutil.Process(audit.pid).children(recursive=True)
        audit.send_signal(number)
        # The pipe ends only when every process that has it has ended.
        try:
            audit.communicate(timeout=60)
        finally:
            audit.kill()
    assert len(started) >= 2
    assert audit.returncode == (-number if number == signal.SIGKILL else 2)
    assert state_of(project) == before


def test_ctrl_z_stops_a_dry_run_and_it_goes_on(project, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import os, signal\nprint(os.getpid(), flush=True)\nsignal.raise_signal(signal.SIGSTOP)\n"
        "print('again')"
    )
    words = [*COMMAND, "audit", "--python", sys.executable, script]
    with subprocess.Popen(words, cwd=project, stdout=subprocess.PIPE) as audit:
        process = psutil.Process(int(audit.stdout.readline()))
        while audit.poll() is None:
            time.sleep(0.1)
            if process.is_running() and "stop" in process.status():
                process.resume()
        assert audit.stdout.read() == b"again\n"


def test_where_no_dry_run_is_possible_the_script_is_not_started(project, tmp_path):
    """A process has only one tracer, so an audit inside a dry run stands for such a system."""
    (inner := tmp_path / "inner.py").write_text("open('last.pt', 'w').write('new')")
    code = f"""
        import subprocess
        for options in ([], ["--in-place"]):
            words = [*{COMMAND}, "audit", "--python", sys.executable, *options, {str(inner)!r}]
            errors = subprocess.run(words, capture_output=True, text=True).stderr
            print("not possible" in errors and "--in-place" in errors, open("last.pt").read())
    """
    assert dry(project, code) == ["True the user's last.pt", "False new"]


@pytest.fixture
def trained(project, audit):
    """Audits code that follows `TRAINS`, in the project's folder."""

    def function(code, *options, ranks=1):
        script = project.parent / "train.py"
        start = f"import os\nos.chdir({str(project)!r})\n"
        script.write_text(start + TRAINS + textwrap.dedent(code))
        before = state_of(project)
        result = audit(*(script if x == "itself" else x for x in options), script, ranks=ranks)
        assert state_of(project) == before
        assert result["verdict"] == "conforms", result
        return result

    return function


@pytest.mark.parametrize("options", [(), ("--every", 2, "--steps", 3)])
def test_the_stop_cannot_be_caught_or_held_up(trained, options):
    code = """
        import atexit, threading
        threading.Thread(target=threading.Event().wait).start()
        atexit.register(print, "atexit")
        torch.save(model, "last.pt")
        try:
            for number in range(9):
                try:
                    step()
                    print(number)
                except:
                    print("swallowed")
        finally:
            print("finally")
    """
    assert trained(code, *options)["output"].split() == ["0", "1", "2"]


def test_what_was_still_in_a_buffer_is_kept(trained, tmp_path):
    code = "log = open('run/log', 'w')\nwhile True:\n    step()\n    log.write('x')"
    trained(code, "--keep", tmp_path / "kept")
    assert [x.read_text() for x in (tmp_path / "kept").rglob("log")] == ["xxx"]


def test_every_run_of_a_comparison_resumes_from_the_users_checkpoint(trained, project):
    code = """
        assert open("last.pt").read() == "the user's last.pt"
        while True:
            step()
            torch.save(model.state_dict(), "last.pt")
            assert torch.equal(torch.load("last.pt", mmap=True)["bias"], model.bias)
    """
    assert "compared" in trained(code, "--against", "itself")["summary"]


def test_a_loaders_workers_and_safetensors_write_to_the_dry_run(trained):
    code = """
        from safetensors.torch import load_file, save_file
        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 9
            def __getitem__(self, i):
                save_file({"x": torch.tensor(i)}, f"run/{i}.safetensors")
                return torch.tensor(i)
        for i in torch.utils.data.DataLoader(Data(), num_workers=1):
            step()
            save_file(model.state_dict(), "last.pt")
            print(int(load_file(f"run/{int(i)}.safetensors")["x"]), *load_file("last.pt"))
    """
    assert trained(code)["output"].splitlines() == [f"{i} bias weight" for i in range(3)]


def test_ranks_read_what_the_others_wrote(trained, tmp_path):
    code = """
        import torch.distributed as dist
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(model)
        torch.manual_seed(rank)
        open(f"run/rank-{rank}", "w").write(f"from-{rank}")
        dist.barrier()
        print(open(f"run/rank-{1 - rank}").read(), flush=True)
        while True:
            step()
    """
    result = trained(code, "--keep", tmp_path / "kept", ranks=2)
    assert "from-0" in result["output"]
    assert "from-1" in result["output"]
    assert sorted(x.name for x in (tmp_path / "kept").rglob("rank-*")) == ["rank-0", "rank-1"]


def test_paddle_saves_and_loads_in_the_dry_run(project, tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import paddle\n"
        "model = paddle.nn.Linear(4, 2)\n"
        "optimizer = paddle.optimizer.SGD(parameters=model.parameters())\n"
        "while True:\n"
        "    model(paddle.randn([8, 4])).square().mean().backward()\n"
        "    optimizer.step()\n"
        "    optimizer.clear_grad()\n"
        "    paddle.save(model.state_dict(), 'last.pt')\n"
        "    assert paddle.load('last.pt')['bias'].equal_all(model.bias)\n"
    )
    before = state_of(project)
    result = conformance("audit", "--json", "--python", python_for("paddle"), script, cwd=project)
    assert json.loads(result.stdout)["verdict"] == "conforms", result.stderr
    assert state_of(project) == before


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["transformers", "lightning"])
def test_a_trainer_leaves_its_earlier_output_alone(project, tmp_path, trainer):
    python, script = python_for("torch"), SCRIPTS / "trainers.py"
    subprocess.run([python, script, trainer], cwd=project, check=True, capture_output=True)
    before, kept = state_of(project), tmp_path / "kept"
    words = ["--json", "--keep", kept, "--python", python, script, trainer]
    result = conformance("audit", *words, cwd=project)
    assert json.loads(result.stdout)["verdict"] == "conforms", result.stderr
    assert state_of(project) == before
    for folder in (project, kept):
        assert list(folder.glob("out/**/events.out.tfevents.*"))
        assert len([*folder.glob("out/checkpoint-*"), *folder.glob("out/step*.ckpt")]) == 1
