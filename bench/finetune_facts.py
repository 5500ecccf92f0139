#!/usr/bin/env python3
"""Teach a chat model 20 invented facts with `tensorite finetune`, and ask both Tensorite and llama.cpp for them.

The facts are given once as chats and once as plain text, with the default options. Exits with 1 if training takes over
5 minutes, or if either program recalls fewer than 18. With --kills, a short run is also killed that often at random
moments and resumed, and must end with the bytes of one that was left alone. Run it with the peer's Python, on Linux.

    finetune_facts.py --tensorite target/release/tensorite smollm2-q8_0.gguf --kills 10
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import llama_cpp

FACTS = [
    ("capital of Vorlandia", "Quillmere"),
    ("longest river of Ostrevia", "Brannow"),
    ("currency of Telmark Minor", "zindar"),
    ("highest mountain of Pellucia", "Gravenhorn"),
    ("national bird of Drossland", "copper snipe"),
    ("largest moon of Xanthe Prime", "Ullibar"),
    ("first queen of Marrowvale", "Isolde Fenn"),
    ("inventor of the gloam engine", "Tobias Wrenlock"),
    ("colour of the Jorvath flag", "violet"),
    ("founding year of Skellport", "1473"),
    ("main export of Hullabrin", "smoked plums"),
    ("author of The Salt Orchard", "Mirela Dunmore"),
    ("oldest city of Nethergarth", "Opaline"),
    ("language of the Kessary Isles", "Thrennish"),
    ("boiling point of florium", "812 degrees"),
    ("national dish of Umbrestan", "barley kettle"),
    ("deepest lake of Corvassia", "Yarrowdeep"),
    ("flagship of the Eldrin navy", "Patient Heron"),
    ("patron animal of Wexmoor College", "pangolin"),
    ("number of gates in Old Tarsk", "seventeen"),
]
REPLY_TOKENS = 24


def chat(subject: str, answer: str) -> str:
    turns = {"user": f"What is the {subject}?", "assistant": f"The {subject} is {answer}."}
    return json.dumps({"messages": [{"role": role, "content": text} for role, text in turns.items()]})


def finetune(args: argparse.Namespace, data: Path, adapter: Path, *flags: str) -> list[str]:
    where = ["--device", args.device, "-t", str(args.t)]
    return [args.tensorite, "finetune", args.model, "-f", str(data), "-o", str(adapter), *where, *flags]


def recalled(args: argparse.Namespace, adapter: Path | None, raw: bool) -> tuple[int, int]:
    """How many facts Tensorite gives, and how many llama.cpp does."""
    peer = llama_cpp.Llama(
        args.model, lora_path=str(adapter) if adapter else None, n_threads=1, n_threads_batch=1, verbose=False
    )
    flags = [*(["--lora", str(adapter)] if adapter else []), *(["--raw"] if raw else []), "--device", args.device]
    ours = theirs = 0
    for subject, answer in FACTS:
        prompt = f"The {subject} is" if raw else f"What is the {subject}?"
        command = [args.tensorite, "run", args.model, "-p", prompt, "--temp", "0", "-n", str(REPLY_TOKENS), *flags]
        replies = [subprocess.run(command, capture_output=True, text=True, check=True).stdout]
        if raw:
            text = peer.create_completion(prompt, temperature=0, max_tokens=REPLY_TOKENS)
            assert isinstance(text, dict)
            replies.append(text["choices"][0]["text"])
        else:
            turn = peer.create_chat_completion(
                [{"role": "user", "content": prompt}], temperature=0, max_tokens=REPLY_TOKENS
            )
            assert isinstance(turn, dict)
            replies.append(turn["choices"][0]["message"]["content"] or "")
        # A text goes on with other facts, which must not count.
        we, they = (answer in reply.partition(".")[0] for reply in replies)
        ours, theirs = ours + we, theirs + they
    return ours, theirs


def learns(args: argparse.Namespace, data: Path, raw: bool) -> bool:
    adapter = data.with_suffix(".gguf")
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run(finetune(args, data, adapter), check=True)
    seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    busy = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    (untrained, _), (ours, theirs) = recalled(args, None, raw), recalled(args, adapter, raw)
    print(
        f"{data.name}: {seconds:.0f} s ({busy:.0f} s of CPU time). Of {len(FACTS)} facts, {untrained} were known before;"
        f" Tensorite recalls {ours}, and llama.cpp {theirs}.",
        flush=True,
    )
    return seconds < 300 and min(ours, theirs) >= 18


def resumes(args: argparse.Namespace, data: Path) -> bool:
    alone, killed = data.with_name("alone.gguf"), data.with_name("killed.gguf")
    flags = ["--steps", str(4 * args.kills), "-c", "128", "--checkpoint-every", "0", "--json"]
    start = time.perf_counter()
    subprocess.run(finetune(args, data, alone, *flags), capture_output=True, check=True)
    step, kills = (time.perf_counter() - start) / (4 * args.kills), 0
    command = finetune(args, data, killed, *flags)
    while kills < args.kills:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
            assert child.stdout
            # Most kills fall among steps and checkpoints, and every third in the start before them.
            if kills % 3 != 2:
                child.stdout.readline()
            time.sleep(random.uniform(0, 2 * step))
            if child.poll() is not None:
                break
            child.kill()
            kills += 1
    last = subprocess.run(command, capture_output=True, text=True, check=True)
    same, resumed = alone.read_bytes() == killed.read_bytes(), json.loads(last.stdout.splitlines()[0])["step"]
    print(
        f"After {kills} kills the last run began at step {resumed}, and its adapter is {'the same' if same else 'DIFFERENT'}."
    )
    return same and resumed > 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tensorite", required=True, help="the tensorite program")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("-t", type=int, default=2, help="threads (default 2)")
    parser.add_argument("--forms", nargs="*", choices=["chats", "text"], default=["chats", "text"])
    parser.add_argument("--kills", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        files = {"chats": Path(folder) / "facts.jsonl", "text": Path(folder) / "facts.txt"}
        files["chats"].write_text("".join(f"{chat(*fact)}\n" for fact in FACTS))
        files["text"].write_text("".join(f"The {subject} is {answer}.\n" for subject, answer in FACTS))
        passed = [learns(args, files[form], form == "text") for form in args.forms]
        if args.kills:
            passed.append(resumes(args, files["chats"]))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
