"""Jobs of Open MPI on this machine. `TENSORITE_MPI` names a program that was built with the feature `mpi`."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

PROGRAM = os.environ.get("TENSORITE_MPI")
MPIRUN = "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca btl self,vader --mca oob_tcp_if_include lo"
TEXT = Path(__file__).with_name("english.txt")

pytestmark = pytest.mark.skipif(not PROGRAM, reason="TENSORITE_MPI names no program")


def job(*commands):
    """The words that start a rank for each command."""
    ranks = [word for command in commands for word in [":", "-np", 1, PROGRAM, *command]]
    return [*MPIRUN.split(), *map(str, ranks[1:])]


def finish(*commands, status=0, typed=""):
    done = subprocess.run(job(*commands), input=typed, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == status, done.stderr
    return done


@pytest.fixture(scope="module")
def model(smollm2_by_peer):
    return smollm2_by_peer("q8_0")


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_give_the_greedy_text_of_one_process(ranks, model):
    # The prompt takes several pieces.
    command = ["run", model, "--raw", "-p", TEXT.read_text()[:900], "-n", 24, "--temp", 0, "-t", 1]
    alone, done = finish(command), finish(*[command] * ranks)
    assert done.stdout == alone.stdout and len(done.stdout) > 24
    assert all(f"rank {rank}, cpu: layers" in done.stderr for rank in range(ranks))


def test_a_chat_goes_on_over_several_turns(model):
    command, typed = ["run", model, "-n", 8, "--temp", 0, "-t", 1], "Name a city.\nName another.\n"
    alone, done = finish(command, typed=typed), finish(command, command, typed=typed)
    assert done.stdout == alone.stdout and done.stderr.count("[prompt:") == 2


def test_input_that_comes_too_late_fails_the_job(model):
    command = ["run", model, "--raw", "-p", "1, 2, 3,", "-n", 200, "--temp", 0, "-t", 1]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(job(command, command), text=True, **pipes) as started:
        assert any("Nothing came" in line for line in started.stderr)
        assert "came too late" in started.communicate("a document")[1] and started.returncode == 1


def test_only_the_first_rank_prints_results(model):
    bench = ["bench", model, "-p", 130, "-n", 2, "-r", 1, "-t", 1, "--json"]
    rows = [json.loads(line) for line in finish(bench, bench).stdout.splitlines()]
    assert [(row["test"], row["ranks"]) for row in rows] == [("pp130", 2), ("tg2", 2)]
    assert "devices" in json.loads(finish(*[["devices", "--json"]] * 2).stdout)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_ends_the_job_with_a_message(victim, model):
    command = ["bench", model, "-p", 1, "-n", 2000, "-r", 100, "-t", 1, "--json"]
    with subprocess.Popen(job(command, command), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as mpirun:
        try:
            assert "pp1" in mpirun.stdout.readline()
            children = Path(f"/proc/{mpirun.pid}/task/{mpirun.pid}/children").read_text().split()
            mark = f"OMPI_COMM_WORLD_RANK={victim}\0".encode()
            (pid,) = (pid for pid in children if mark in Path(f"/proc/{pid}/environ").read_bytes())
            os.kill(int(pid), signal.SIGKILL)
            _, message = mpirun.communicate(timeout=10)
        finally:
            mpirun.terminate()
    assert mpirun.returncode != 0 and f"rank {victim} " in message and "signal 9" in message


def test_a_mistake_is_told_once_with_its_rank(model, smollm2_by_peer):
    def command(path):
        return ["run", path, "-p", "Hi", "-n", 1]

    for paths, message in [
        (["absent", "absent"], "error: absent: No such file"),
        ([model, "absent"], "error: rank 1: absent: No such file"),
        ([model, smollm2_by_peer("q4_0")], "error: rank 1: it differs from rank 0 in its model"),
    ]:
        done = finish(*map(command, paths), status=1)
        assert message in done.stderr and done.stderr.count("error:") == 1 and not done.stdout


def test_ranks_that_would_wait_for_each_other_are_refused(model, tmp_path):
    run, tune = ["run", model, "-p", "Hi", "-n", 1], ["finetune", model, "-f", TEXT, "-o", tmp_path / "a.gguf"]
    for commands in [(["devices"], run), (run, ["devices"]), (tune, run)]:
        assert "error: rank 1: it differs from rank 0 in its command" in finish(*commands, status=1).stderr


def test_two_training_ranks_give_the_loss_of_one_with_twice_the_batch(model, tmp_path):
    def command(name, *flags):
        sizes = [
            "--steps",
            3,
            "--rank",
            2,
            "-c",
            16,
            "--validation",
            0.1,
            "--validate-every",
            1,
            "--lr",
            0.003,
            "-t",
            1,
        ]
        return ["finetune", model, "-f", TEXT, "-o", tmp_path / name, "--json", *sizes, *flags]

    alone, done = finish(command("one.gguf", "--accumulate", 2)), finish(command("two.gguf"), command("unused.gguf"))
    alone, steps = ([json.loads(line) for line in it.stdout.splitlines()] for it in (alone, done))
    for key in ["loss", "validation_loss", "gradient_norm", "tokens"]:
        assert [step[key] for step in steps] == pytest.approx([step[key] for step in alone], rel=1e-5), key
    assert len(steps) == 3 and sorted(path.name for path in tmp_path.iterdir()) == ["one.gguf", "two.gguf"]
    refused = finish(command("three.gguf"), command("three.gguf", "--seed", 1), status=1)
    assert "error: rank 1: it differs from rank 0 in its --seed" in refused.stderr
    rarely = command("three.gguf")
    rarely[rarely.index("--validate-every") + 1] = 2
    assert "in its --validate-every" in finish(command("three.gguf"), rarely, status=1).stderr
