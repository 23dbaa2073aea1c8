"""Writes the tables at the end of operators.md from the code: `python -m docs.operator_tables`."""

import ast
import inspect
from pathlib import Path

import onnx

from refcomp import ops
from refcomp.frontend import networks
from refcomp.frontend.onnx import control, readers
from refcomp.frontend.onnx.context import Context
from refcomp.frontend.onnx.readers import microsoft
from refcomp.frontend.torch import readers as aten

PAGE = Path(__file__).parent / "reference" / "operators.md"
MARK = "<!-- The rest is written by `python -m docs.operator_tables`. -->\n"
NEWEST_OPSET = 29
"""Operators that ONNX added later are left out, so that a new onnx package does not change the page."""
ATEN = """These have readers. Most others reach them through torch's own decompositions, and the rest are
[refused by name](../guides/torch.md#operators).
"""


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cell.replace('|', '&#124;') for cell in line)} |\n" for line in lines)


def _family(name):
    module = getattr(ops, name)
    own = {
        operator.name: operator for operator in ops.OPERATORS.values() if operator.define.__module__ == module.__name__
    }
    rows, scalar = [], {}
    for title, operator in sorted(own.items()):
        params = operator.signature.parameters.values()
        signature = ", ".join(p.name if p.default is p.empty else f"{p.name}={p.default!r}" for p in params)
        meaning = " ".join(inspect.getdoc(operator.define).split())
        if meaning.startswith("The scalar operation"):
            scalar.setdefault(signature, []).append(f"`{title}`")
        else:
            rows.append([f"`{title}({signature})`", meaning])
    rows += [[", ".join(names), f"The [scalar operation](arithmetic.md) on `({x})`."] for x, names in scalar.items()]
    return f"### {name.capitalize()}\n\n{module.__doc__}\n\n{_table(['operator', 'meaning'], rows)}"


def _wording(message):
    parts = message.values if isinstance(message, ast.JoinedStr) else [message]
    return "".join(part.value if isinstance(part, ast.Constant) else "…" for part in parts)


def checks():
    """The message of each numbered check, with its values left out."""
    found = {}
    paths = [path for package in (ops, readers) for path in Path(package.__file__).parent.rglob("*.py")]
    for path in sorted([*paths, Path(networks.__file__)]):
        for call in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(call, ast.Call) and getattr(call.func, "id", None) == "require":
                found[call.args[1].value] = _wording(call.args[2])
    return dict(sorted(found.items()))


def _onnx():
    context = Context({**readers.READERS, **control.READERS}, {"": NEWEST_OPSET}, {}, None)
    kinds = {"a reader": [], "its ONNX function body": [], "refused": []}
    for name in sorted(
        {schema.name for schema in onnx.defs.get_all_schemas() if onnx.defs.has(schema.name, NEWEST_OPSET)}
    ):
        refused = context.missing([onnx.helper.make_node(name, [], [])])
        kinds["refused" if refused else "a reader" if name in context.readers else "its ONNX function body"].append(
            name
        )
    return _table(
        ["read by", "operators"], [[f"{kind} ({len(names)})", ", ".join(names)] for kind, names in kinds.items()]
    )


def _aten():
    rows = []
    for family in aten.FAMILIES:
        names = sorted(
            {name if name.startswith(("prims.", "higher_order.")) else name.partition(".")[0] for name in family.reads}
        )
        rows.append([f"{family.__name__.rpartition('.')[2]} ({len(names)})", ", ".join(f"`{name}`" for name in names)])
    return _table(["family", "operators"], rows)


def page():
    """The page, with its tables up to date."""
    sections = ["## Operators\n", *map(_family, ops.FAMILIES)]
    sections += ["## Checks\n", _table(["check", "message"], [[f"`{rule}`", text] for rule, text in checks().items()])]
    sections += [f"## ONNX's standard operators, up to opset {NEWEST_OPSET}\n", _onnx()]
    names = [name.rpartition(".") for name in sorted(microsoft.READERS)]
    domains = {"`com.microsoft`": "com.microsoft", "the default": ""}
    rows = [[title, ", ".join(name for own, _, name in names if own == domain)] for title, domain in domains.items()]
    sections += ["## onnxruntime's operators\n", _table(["domain", "operators"], rows)]
    sections += ["## Torch's ATen operators\n", ATEN, _aten()]
    return "\n".join([PAGE.read_text("utf-8").partition(MARK)[0] + MARK, *sections])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
