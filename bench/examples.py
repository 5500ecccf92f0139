#!/usr/bin/env python3
"""Check the ResNet and Whisper examples against transformers, and time ResNet beside eager PyTorch.

Needs torch, torchvision, transformers, scikit-image and scipy, and the program espeak-ng. The pictures are
scikit-image's, and espeak-ng speaks the recordings. Exits with 1 if a label or a token differs.

    cargo build --release -p tensorite-examples
    examples.py --programs target/release --resnet resnet-50 --whisper whisper-tiny
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from statistics import median
from types import ModuleType
from typing import Any

PICTURES = ["chelsea.png", "coffee.png", "astronaut.png", "rocket.jpg", "camera.png", "motorcycle_left.png"]
RATE = 16_000
STORY = (
    "The train left the station at seven in the morning. It crossed the river and climbed into the hills. "
    "Most of the passengers were asleep, but one old man was reading a newspaper. At noon they stopped in a small "
    "town, where children were selling apples and bread. The weather changed in the afternoon, and it began to rain. "
    "Nobody knew when they would arrive. The driver said that a tree had fallen on the line, and that they would have "
    "to wait. So the people opened their bags and shared what they had. When the train moved again it was dark, and "
    "they could see the lights of the city far away."
)
# The last is longer than one window of 30 seconds.
SPEECHES = [
    ("en-us", "The quick brown fox jumps over the lazy dog, and then it runs home for dinner."),
    ("de", "Guten Morgen. Heute ist das Wetter sehr schön, und wir gehen in die Stadt."),
    ("en-us", STORY),
]


def ours(args: argparse.Namespace, program: str, *arguments: object) -> dict[str, Any]:
    command = [args.programs / program, *arguments, "--json", "--device", args.device, "-t", args.t]
    return dict(json.loads(subprocess.check_output([str(part) for part in command])))


def check_resnet(args: argparse.Namespace, torch: ModuleType, transformers: ModuleType) -> bool:
    processor = transformers.AutoImageProcessor.from_pretrained(args.resnet)
    model = transformers.ResNetForImageClassification.from_pretrained(args.resnet).eval()
    agree = True
    for name in PICTURES:
        path = Path(import_module("skimage.data").__path__[0]) / name
        pixels = processor(import_module("PIL.Image").open(path).convert("RGB"), return_tensors="pt").pixel_values
        probabilities = model(pixels).logits[0].softmax(0)
        expected = probabilities.topk(5).indices.tolist()
        labels = ours(args, "resnet", args.resnet, path)["labels"]
        found = [label["id"] for label in labels]
        error = max(abs(label["probability"] - probabilities[label["id"]].item()) for label in labels)
        verdict = "the same top five" if found == expected else f"DIFFERENT: {found}, not {expected}"
        print(f"{name}: {verdict}, probabilities within {error:.1e}: {labels[0]['label']}")
        agree &= found == expected

    def theirs(layout: object) -> float:
        """The seconds from pixels in memory to the top five."""
        network, batch = model.to(memory_format=layout), pixels.contiguous(memory_format=layout)
        seconds = []
        for _ in range(args.runs + 1):
            start = time.perf_counter()
            network(batch).logits.softmax(1).topk(5)
            seconds.append(time.perf_counter() - start)
        return median(seconds[1:])

    if args.pairs:
        time_resnet(args, torch, theirs, path)
    return agree


def time_resnet(args: argparse.Namespace, torch: ModuleType, theirs: Callable[[object], float], path: Path) -> None:
    layouts = {"eager PyTorch": torch.contiguous_format, "the same, channels last": torch.channels_last}
    own: list[float] = []
    peers: dict[str, list[float]] = {name: [] for name in layouts}
    for _ in range(args.pairs):
        own.append(median(ours(args, "resnet", args.resnet, path, "--runs", args.runs)["seconds"]))
        for name, layout in layouts.items():
            peers[name].append(theirs(layout))
    print(f"Tensorite: {median(own) * 1e3:.1f} ms on {args.t} threads")
    for name, times in peers.items():
        ratios = [peer / mine for peer, mine in zip(times, own, strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name}: {median(times) * 1e3:.1f} ms; Tensorite is {median(ratios):.2f} times as fast ({spread})")


def check_whisper(args: argparse.Namespace, transformers: ModuleType, folder: Path) -> bool:
    wavfile, signal = import_module("scipy.io.wavfile"), import_module("scipy.signal")
    processor = transformers.WhisperProcessor.from_pretrained(args.whisper)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(args.whisper).eval()
    agree = True
    for voice, text in SPEECHES:
        # Both get the same samples, since no two resamplers agree.
        path = folder / "speech.wav"
        subprocess.run(["espeak-ng", "-v", voice, "-s", "150", "-w", path, text], check=True)
        rate, spoken = wavfile.read(path)
        samples = signal.resample_poly(spoken / 32768, RATE, rate).astype("float32")
        wavfile.write(path, RATE, samples)

        long = len(samples) > 30 * RATE
        whole = {"truncation": False, "padding": "longest"} if long else {}
        inputs = processor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole)
        expected = model.generate(**inputs, task="transcribe", return_timestamps=long)[0].tolist()
        found = ours(args, "whisper", args.whisper, path)
        same = found["tokens"] == expected
        verdict = f"the same {len(expected)} tokens" if same else f"DIFFERENT: {found['tokens']}, not {expected}"
        print(f"{len(samples) / RATE:.0f} s of {voice}: {verdict}: {found['text']}")
        agree &= same
    return agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--programs", type=Path, required=True, help="the folder with resnet and whisper")
    parser.add_argument("--resnet", help="the folder of microsoft/resnet-50")
    parser.add_argument("--whisper", help="the folder of openai/whisper-tiny")
    parser.add_argument("--device", default="cpu", help="Tensorite's; PyTorch runs on the CPU")
    parser.add_argument("--pairs", type=int, default=7, help="turns of timing for each; 0 skips it")
    parser.add_argument("--runs", type=int, default=20, help="runs in each turn")
    parser.add_argument("-t", type=int, default=2, help="threads for both (default 2)")
    args = parser.parse_args()
    if not (args.resnet or args.whisper):
        parser.error("give --resnet, --whisper or both")

    # Imported by name, so that the script type-checks where they are not installed.
    torch, transformers = import_module("torch"), import_module("transformers")
    torch.set_num_threads(args.t)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    agree = True
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        if args.resnet:
            agree &= check_resnet(args, torch, transformers)
        if args.whisper:
            agree &= check_whisper(args, transformers, Path(folder))
    raise SystemExit(not agree)


if __name__ == "__main__":
    main()
