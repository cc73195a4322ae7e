"""A LiteRT file as C source, for firmware that has no file system."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence

from unitprune.conversion.footprint import Footprint
from unitprune.conversion.input_norms import Normalization

SUFFIXES = (".c", ".cc", ".cpp", ".h")

_TEMPLATE = """\
/* A model for TensorFlow Lite Micro, written by unitprune. It is both C11 and C++11.
 * Compile it, or include it in one source file. */

#include <stdalign.h>

#ifdef __cplusplus
extern "C" {{
#define MODEL_CONSTANT extern const
#else
#define MODEL_CONSTANT const
#endif

/* The operators that the resolver must have. */
MODEL_CONSTANT char {name}_operators[] = "{operators}";
MODEL_CONSTANT unsigned int {name}_operator_count = {operator_count};

/* The bytes of the tensor arena, {origin}. Other kernels may need more. */
MODEL_CONSTANT unsigned int {name}_arena_size = {ram};
{normalization}
MODEL_CONSTANT unsigned int {name}_len = {flash};
alignas(16) MODEL_CONSTANT unsigned char {name}[] = {{
{content}
}};

#undef MODEL_CONSTANT
#ifdef __cplusplus
}}
#endif
"""


def source(
    stem: str,
    content: bytes,
    operators: Sequence[str],
    footprint: Footprint,
    normalization: Mapping[str, Normalization],
) -> str:
    """The text of the file. Its symbols start with `g_` and the file's name."""
    name = f"g_{_identifier(stem)}"
    constants = "".join(
        f"\n/* For the input {_identifier(key)}, quantise (x - mean) / std. */\n"
        + "".join(
            f"MODEL_CONSTANT float {name}_{_identifier(key)}_{field}[] = {{\n"
            f"{_rows(f'{x:.9e}f' for x in values.ravel())}\n}};\n"
            for field, values in norm._asdict().items()
        )
        for key, norm in normalization.items()
    )
    return _TEMPLATE.format(
        name=name,
        operators=" ".join(map(_identifier, operators)),
        operator_count=len(operators),
        origin="estimated" if footprint.is_estimate else "measured on a 64-bit host",
        ram=footprint.ram,
        flash=len(content),
        normalization=constants,
        content=_bytes(content),
    )


def _identifier(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", text)


def _rows(values: Iterable[str]) -> str:
    return textwrap.indent(textwrap.fill(", ".join(values), 84), "    ")


def _bytes(content: bytes) -> str:
    rows = (content[start : start + 14] for start in range(0, len(content), 14))
    return "\n".join(f"    0x{row.hex(' ').replace(' ', ', 0x')}," for row in rows)
