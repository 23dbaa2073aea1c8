"""A language model beside onnxruntime: its answers, its bits, its speed and its memory. It fails if a goal is missed.

Usage: python benchmarks/llm.py FOLDER [logits] [bits] [speed] [context] [start] [check] [--threads 1 2] [--rounds 5]

FOLDER is what examples/chat.py takes, and both libraries are driven by that program's `Decoder`: with each past and its
present bound to one buffer where the model allows it, as onnxruntime-genai does. They take turns, and each figure is
the best round's. `check` is slow, and runs only if it is named.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from chat import ChatError, Decoder, Files, locate

OURS, PEER = "refcomp.onnx", "onnxruntime"
PROMPT, STEPS, LONG = 128, 32, 2000
TEXT = """\
The river leaves the mountains as a narrow stream, and for the first fifty miles it falls too quickly for any boat. \
Farmers in the upper valley grow barley and keep sheep, and in the autumn they drive their flocks down to the market \
town, where the old stone bridge has stood for six hundred years. Below the bridge the water slows and widens. Barges \
once carried grain, timber and salt from there to the sea, a journey of nine days, until the railway was built and \
did the same in an afternoon. Most of the warehouses were pulled down, but one became a school and another a library. \
Every spring, when the snow melts, the river rises by several feet and covers the meadows on both banks. The people \
who live there do not complain about it, because the mud that it leaves behind is the reason why their fields are the \
richest in the country. Engineers have twice proposed to build a dam, and twice the town has voted against it. A \
visitor who asks why is usually taken to the top of the church tower, and told to look for himself.

To make a simple loaf of bread you need only flour, water, salt and yeast. Mix them in a large bowl until no dry flour \
is left, then cover the bowl with a cloth and leave it in a warm place. After an hour or two the dough will have \
doubled in size, because the yeast feeds on sugar and gives off a gas that is trapped inside. Turn it out on the \
table, fold it a few times, and let it rise again. Bake it in a very hot oven for about forty minutes, and do not cut \
it until it has cooled.

The Moon has no light of its own. What we see is sunlight that its surface reflects, and its shape seems to change \
because we look at the lit half from a different angle each night. It takes about a month to go around the Earth, and \
it turns on its axis in exactly the same time, so that it always shows us the same face. Its gravity pulls on the \
oceans and causes the tides, which are highest when the Sun, the Earth and the Moon lie in a straight line."""

Finding = tuple[str, bool]
"""A line of the report, and whether it meets its goal."""


def decoder(files: Files, name: str, threads: int, source: bytes | None = None, **more: bool) -> Decoder:
    library = import_module(name)
    options = library.SessionOptions()
    options.intra_op_num_threads = threads
    if source:
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(files.model.parent)
        )
    session = library.InferenceSession(source or str(files.model), options, ["CPUExecutionProvider"], **more)
    return Decoder(library, session, files, LONG + 2 * STEPS)


def restarted(model: Decoder, tokens: Sequence[int], cuts: Sequence[int] = ()) -> np.ndarray:
    """The logits of some tokens from an empty cache, fed in pieces."""
    model.tokens.clear()
    return np.concatenate([model(piece.tolist()) for piece in np.split(np.array(tokens), cuts)]).astype(np.float32)


def perplexity(logits: np.ndarray, tokens: Sequence[int]) -> float:
    gaps = logits[:-1] - logits[:-1].max(1, keepdims=True)
    return float(np.exp(np.mean(np.log(np.exp(gaps).sum(1)) - gaps[np.arange(len(gaps)), tokens[1:]])))


def without_rounding(files: Files) -> bytes:
    """The model at `accuracy_level` 1, where no activation is quantised."""
    model = import_module("onnx").load(files.model, load_external_data=False)
    for attribute in (x for node in model.graph.node for x in node.attribute if x.name == "accuracy_level"):
        attribute.i = 1
    return model.SerializeToString()


class Benchmark:
    """Each public method is an item that the command line may name."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.files = options, Files(locate(options.folder, options.file))
        self.tokens = self.files.tokenizer().encode(TEXT, add_special_tokens=False).ids
        self.model = cache(partial(decoder, self.files))

    def logits(self) -> Iterator[Finding]:
        """One changed rounding flips later codes, so both are judged by their distance from unrounded activations."""
        exact = restarted(decoder(self.files, PEER, 1, without_rounding(self.files)), self.tokens)
        ours, theirs = (restarted(self.model(name, 1), self.tokens) for name in (OURS, PEER))
        near, far = (np.linalg.norm(y - exact) / np.linalg.norm(exact) for y in (ours, theirs))
        same = np.mean(ours.argmax(1) == theirs.argmax(1))
        line = f"{near:.2e} from level 1's, where onnxruntime's are {far:.2e}; {same:.1%} of the likeliest tokens agree"
        yield line, bool(near <= max(1.25 * far, 1e-2 if "f2" in self._dtype() else 1e-4))
        own, peer, plain = (perplexity(y, self.tokens) for y in (ours, theirs, exact))
        line = f"perplexity of {len(self.tokens)} tokens {own:.3f}, against {peer:.3f}, and {plain:.3f} at level 1"
        yield line, abs(own / peer - 1) <= 0.01

    def _dtype(self) -> str:
        return next(iter(self.model(OURS, 1).caches.values())).dtype.str

    def bits(self) -> Iterator[Finding]:
        tokens, splits = self.tokens[:PROMPT], {"whole": [], "token by token": range(1, PROMPT)}
        splits |= {"in 7 pieces": [1, 3, 40, 63, 65, 66]}
        for name in (OURS, PEER):
            whole = restarted(self.model(name, 1), tokens)
            runs = [(n, split) for n in self.options.threads for split in splits if (n, split) != (1, "whole")]
            for threads, split in runs if name == OURS else [(1, "in 7 pieces")]:
                other = restarted(self.model(name, threads), tokens, splits[split])
                count = np.count_nonzero(other.view("u4") != whole.view("u4"))
                line = f"{name}, {split}, threads={threads}: {count:,} of {whole.size:,} logits differ from a prefill's"
                yield line, name == PEER or not count

    def _rates(self, threads: int, start: int, work: Sequence[Sequence[int]]) -> list[float]:
        """Each library's tokens a second for some calls, after the first `start` tokens of its context."""
        best, clock = {OURS: np.inf, PEER: np.inf}, time.process_time if self.options.cpu_time else time.perf_counter
        for _ in range(self.options.rounds):
            for name in best:
                model = self.model(name, threads)
                del model.tokens[start:]
                time.sleep(0.05 * (threads > 1))  # until the other's threads have stopped spinning
                began = clock()
                for tokens in work:
                    model(tokens)
                best[name] = min(best[name], clock() - began)
        return [sum(map(len, work)) / seconds for seconds in best.values()]

    def _compared(self, what: str, threads: int, rates: Sequence[float], goal: float) -> Finding:
        ours, peer = rates
        line = f"{what}, threads={threads}: {ours:.0f} tokens a second, against {peer:.0f}: {ours / peer:.2f} times"
        return line, ours >= goal * peer

    def speed(self) -> Iterator[Finding]:
        from refcomp.driver.compiler import Compiler
        from refcomp.tools.profile import measure_peak

        tokens, steps = self.tokens[:PROMPT], [[token] for token in self.tokens[:STEPS]]
        for threads in self.options.threads:
            rates = self._rates(threads, 0, [tokens])
            yield self._compared(f"a prompt of {PROMPT}", threads, rates, 1.8 if threads == 1 else 1)
            rates = self._rates(threads, PROMPT, steps)
            yield self._compared("decoding", threads, rates, 2 if threads == 1 else 1)
            step = _bytes_of_a_step(self.model(OURS, threads))
            read, peak = step * rates[0] / 1e9, measure_peak(Compiler.create("cpu", threads)).bytes / 1e9
            yield (
                f"decoding reads {step / 1e6:.0f} MB a token: {read:.1f} GB/s, {read / peak:.0%} of a sum's {peak:.1f}",
                True,
            )

    def context(self) -> Iterator[Finding]:
        tokens, steps = np.resize(self.tokens, LONG).tolist(), [[token] for token in self.tokens[: STEPS // 2]]
        for threads in self.options.threads:
            for name in (OURS, PEER):
                self.model(name, threads).continue_with(tokens)
            last = self._rates(threads, LONG - PROMPT, [tokens[-PROMPT:]])
            yield self._compared(f"the last {PROMPT} of a prompt of {LONG:,}", threads, last, 1)
            yield self._compared(f"decoding after {LONG:,}", threads, self._rates(threads, LONG, steps), 1)

    def start(self) -> Iterator[Finding]:
        """A new process, from before it imports the library until it has a prompt's first token; then some steps."""
        with TemporaryDirectory() as folder:
            # Bytecode is kept, as after `pip install`, or each start would compile the modules that it imports.
            own = {"REFCOMP_CACHE_DIR": folder, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{folder}/pyc"}

            def run(name: str) -> list[float]:
                command = [
                    sys.executable,
                    __file__,
                    str(self.files.model),
                    "--here",
                    name,
                    *map(str, self.tokens[:PROMPT]),
                ]
                done = subprocess.run(command, env=os.environ | own, stdout=subprocess.PIPE, check=True)
                wall, cpu, peak = json.loads(done.stdout)
                return [cpu if self.options.cpu_time else wall, peak]

            cold, warm, _, peer = map(run, (OURS, OURS, PEER, PEER))
        yield f"the first token in {cold[0]:.1f} s cold and {warm[0]:.2f} s warm, against {peer[0]:.2f}", warm[0] < 2
        line = f"peak memory {cold[1]:.0f} MiB cold and {warm[1]:.0f} warm, against {peer[1]:.0f}"
        yield (
            f"{line}: {cold[1] / peer[1]:.2f} and {warm[1] / peer[1]:.2f} times",
            max(cold[1], warm[1]) <= 1.3 * peer[1],
        )

    def check(self) -> Iterator[Finding]:
        model = decoder(self.files, OURS, 1, check=True)
        for what, tokens in (("a prefill of 5 tokens", self.tokens[:5]), ("a step", self.tokens[5:6])):
            model(tokens)  # which raises a CompilerBug at the first kernel that differs
            verdicts = model.session.kernel.verdicts
            yield f"{what}: {len(verdicts)} kernels match the interpreter", bool(verdicts) and all(verdicts)


def _bytes_of_a_step(model: Decoder) -> int:
    """The used part of the cache, and the weights but for the tables that a step only looks a row up in."""
    from refcomp.spec.expr import Load
    from refcomp.spec.ir import Func
    from refcomp.spec.node import find

    graph, read = model.session.kernel.variant.program, {}
    weights, views = dict(graph.constants), {x.results[0]: x.inputs[0] for x in graph.nodes if x.callee == "reshape"}
    for node in graph.walk():
        if isinstance(node.callee, Func):
            tables = {load.buffer for load in find(node.callee, Load) if find(load.indices, Load)}
            given = (
                views.get(x, x)
                for param, x in zip(node.callee.params, node.inputs, strict=False)
                if param not in tables
            )
            read |= {weights[x]: weights[x].array.nbytes for x in given if x in weights}
    return sum(read.values()) + sum(cache[:, :, : len(model.tokens)].nbytes for cache in model.caches.values())


def first_token(path: str, name: str, tokens: list[int]) -> None:
    """Print the seconds, by the clock and of the CPU, and then this process's peak memory in MiB."""
    began = time.perf_counter(), time.process_time()
    model = decoder(Files(Path(path)), name, 1)
    token = int(model(tokens)[-1].argmax())
    seconds = time.perf_counter() - began[0], time.process_time() - began[1]
    for _ in range(STEPS):
        token = int(model([token])[-1].argmax())
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(json.dumps([*seconds, int(peak) / 1024]))


def main() -> bool:
    items = ["logits", "bits", "speed", "context", "start", "check"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("items", nargs="*", help=", ".join(items))
    parser.add_argument("--file", help="which model of the folder")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="time one thread on a busy machine")
    parser.add_argument("--here", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args()
    if options.here:
        first_token(options.folder, options.here[0], list(map(int, options.here[1:])))
        return True
    if unknown := set(options.items) - set(items):
        parser.error(f"there is no item {', '.join(sorted(unknown))}")
    benchmark, passed = Benchmark(options), True
    for item in options.items or items[:-1]:
        findings: Callable[[], Iterator[Finding]] = getattr(benchmark, item)
        for line, met in findings():
            print(f"{item}: {line}{'' if met else '  MISSED'}", flush=True)
            passed &= met
    return passed


if __name__ == "__main__":
    try:
        sys.exit(not main())
    except ChatError as error:
        sys.exit(f"error: {error}")
