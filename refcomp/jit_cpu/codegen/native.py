"""The calls into LLVM: text to an object file, and an object file into this process."""

from __future__ import annotations

import io
import json
import subprocess
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import count

import llvmlite.binding as llvm

from refcomp.jit_cpu.codegen import libcalls
from refcomp.jit_cpu.target import CpuTarget, Isa, host
from refcomp.spec.backend import Cache
from refcomp.support.errors import CompilerBug, TargetError
from refcomp.support.locks import across_forks, compiling

VERSION = llvm.llvm_version_info
_BASELINES = {Isa.X86: "x86-64", Isa.AARCH64: "generic"}
_BUNDLE = b"objects\n"
_LOADS_A_JIT = 64
"""A JIT keeps about 9 KB for each library that it has ever loaded, so after this many a new one takes over."""
_LOADS = count()
_RESIDENT: list[Library] = []
_LLVM = across_forks(llvm.ffi.lib._lock)
"""llvmlite holds this through each call into LLVM, while other threads run Python. A finalizer may take it anywhere."""
_TRIAL = """
import io
import json, sys, llvmlite.binding as llvm
text, triple, options = json.load(sys.stdin)
llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
llvm.Target.from_triple(triple).create_target_machine(**options).emit_object(llvm.parse_assembly(text))
"""


def _machine_options(target: CpuTarget) -> dict[str, str]:
    """The baseline CPU plus the features, because a model's name would bring in features of its own."""
    features = ",".join(f"+{feature}" for feature in sorted(target.features))
    if target.bare_metal:  # addresses from literal pools, and the scheduler that minds register pressure
        return {"cpu": target.cpu, "features": "+no-movt,+use-misched", "reloc": "static", "codemodel": "small"}
    return {"cpu": _BASELINES[target.isa], "features": features, "reloc": "pic", "codemodel": "small"}


def fingerprint(target: CpuTarget) -> str:
    """All but the module that decides what `compile_object` gives."""
    return f"{VERSION} {target.triple} {_machine_options(target)}"


def _machine(target: CpuTarget) -> llvm.TargetMachine:
    if target.triple == llvm.get_process_triple():  # the other back ends would page in megabytes of their code
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(**_machine_options(target))


def _parse(text: str) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text, llvm.create_context())
    module.verify()  # invalid IR would abort the process later on
    return module


@compiling()
def compile_object(text: str, target: CpuTarget, assembly: bool = False) -> bytes:
    """Optimise a module and compile it to an object file, or to `assembly` for reading."""
    machine = _machine(target)
    try:
        module = _parse(text)
    except RuntimeError as error:
        raise CompilerBug(f"the CPU emitter wrote invalid LLVM IR: {str(error)[:600]}") from None
    module.data_layout = str(machine.target_data)
    # Lowering has chosen the vectors and the unrolling. With that done, O1 gives code as fast as O3's.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = tuning.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, tuning)
    passes = builder.getModulePassManager()
    passes.run(module, builder)
    llvm.newpassmanagers.NewPassManager._dispose(passes)  # llvmlite's own `close` never gets here
    passes.detach()
    with _LLVM:  # options belong to the process, so no other thread may set its own before this code is emitted
        # These free a Cortex-M's registers of loop indices, and pair its loads as LDRD.
        llvm.set_option("", f"-lsr-preferred-addressing-mode={'postindexed' if target.isa is Isa.THUMB else 'none'}")
        llvm.set_option("", "-arm-prera-ldst-opt-reorder-limit=2")
        if target.emulated and (missing := libcalls.needed(machine.emit_assembly(module.clone()), target)):
            module = _parse(f"{module}\n{missing}")
        return machine.emit_assembly(module).encode() if assembly else machine.emit_object(module)


def stored_bytes(image: bytes) -> int:
    """How much of an object file a program holds: its code and its constant data."""
    kept = (b".text", b".rodata", b".data", b".ARM.exidx", b"__text", b"__const", b"__literal")
    file = llvm.ObjectFileRef.from_data(image)
    return sum(section.size() for section in file.sections() if (section.name() or b"").startswith(kept))


def impurity(text: str) -> str | None:
    """What is wrong with a module that should be valid, and should call only intrinsics that have no effects."""
    try:
        module = _parse(text)
    except RuntimeError as error:
        return " ".join(line.strip() for line in str(error).splitlines()[:3])[:300]
    for function in module.functions:
        if function.is_declaration and not {b"memory(none)"} <= set(b" ".join(function.attributes).split()):
            return f"{function.name} is not an intrinsic without side effects"
    return None


@cache
def fatal_error(text: str, target: CpuTarget) -> str | None:
    """Why LLVM aborts on a module, as it does on an intrinsic that the CPU lacks. A child process finds out."""
    request = json.dumps([text, target.triple, _machine_options(target)])
    trial = subprocess.run([sys.executable, "-P", "-c", _TRIAL], input=request, capture_output=True, text=True)
    return (trial.stderr.strip() or "it crashed").splitlines()[0][:200] if trial.returncode else None


def bundle(objects: Iterable[bytes]) -> bytes:
    """Object files that are to be loaded together, as one image."""
    return b"".join([_BUNDLE, *(len(each).to_bytes(8) + each for each in objects)])


def _objects(image: bytes) -> Iterator[bytes]:
    if not image.startswith(_BUNDLE):
        yield image
        return
    rest = io.BytesIO(image.removeprefix(_BUNDLE))
    while size := int.from_bytes(rest.read(8)):
        yield rest.read(size)


class Library:
    """An object file or a bundle, loaded for as long as this is alive. It may call the C library."""

    @compiling()
    def __init__(self, image: bytes, exports: tuple[str, ...], imports: Mapping[str, int]) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for each in _objects(image):
            builder.add_object_img(each)
        for name in exports:
            builder.export_symbol(name)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        jit = _jit((number := next(_LOADS)) // _LOADS_A_JIT)
        try:
            self.symbols = builder.link(jit, f"library{number}")
        except RuntimeError as error:
            raise TargetError(f"cannot load the compiled code: {str(error)[:300]}") from None
        weakref.finalize(self, _unload, self.symbols, jit).atexit = False


def _unload(symbols: llvm.ResourceTracker, jit: llvm.LLJIT) -> None:
    """It is given the JIT so that this outlives its libraries, in whatever order the collector takes things."""
    symbols.close()


def _plain() -> CpuTarget:
    return replace(host(), features=frozenset())  # a cache may be shared by machines with other features


@cache
def _plain_object(text: str) -> bytes:
    return compile_object(text, _plain())


def runtime_image(text: str, store: Cache) -> bytes:
    """The object file for a part of the runtime. It passes through each `store`, as a saved kernel's must hold it."""
    return store(f"{fingerprint(_plain())} {text}", partial(_plain_object, text))


def resident(image: bytes, exports: tuple[str, ...], imports: Mapping[str, int]) -> llvm.ResourceTracker:
    """The addresses of what an object file exports, which stays in this process for good."""
    _RESIDENT.append(library := Library(image, exports, imports))
    return library.symbols


@lru_cache(maxsize=1)
def _jit(generation: int) -> llvm.LLJIT:
    """JITLink gives an object one span of memory. The older linker may put its sections over 2 GB apart, and abort."""
    return llvm.create_lljit_compiler(_machine(host()), use_jit_link=True, suppress_errors=True)
