"""A user's module with all that it imports, as it was when it was loaded.

Slang knows a module by its name alone. So each file gets a name of its own, and what refers to it
is rewritten. Then two modules may share names with each other and with our library.
"""

import codecs
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from slang_inductor.description import DriverFault
from slang_inductor.errors import OptionError
from slang_inductor.functions import editions, variables
from slang_inductor.functions.outline import Outline
from slang_inductor.functions.tokens import code_of
from slang_inductor.toolchain import slang
from slang_inductor.toolchain.cache import digest
from slang_inductor.toolchain.workspace import RENAMED, File, Flags

_REFERENCE = re.compile(
    r"""(?P<verb>\b(?:__import|import|__include|implementing|module))[ \t]+
            (?:"(?P<file>[^"\n]+)"|(?P<module>[\w.]+))[ \t]*;
        | \#[ \t]*include[ \t]*(?P<open>\\?"|<)(?P<header>[^"\\>\n]+)(?P<close>\\?"|>)""",
    re.VERBOSE,
)
_WORD = re.compile(r'//.*|"(?:\\.|[^"\\\n])*"|\w+')  # Strings stay as they are.
_PUBLIC = re.compile(
    r"^public +(?:(?:struct|interface|typealias) +(\w+)|(?!extension).*? (\w+)(?:<.*>)?\()", re.M
)
# These stand for names that depend on the digest of all files.
_LIBRARY, _OWNER = "\0library", "\0owner"
_REWRITTEN = re.compile(r'(?:__exported +)?(?:#include "|\w+ )\0[a-z]+(?:_(\d+))?(?:\.h"|;)')
_OUR_MACROS = """CUDA VULKAN CPU ANALYSIS SUBGROUP_SIZE unroll WORD_STORAGE FLOAT32_ATOMICS
    LOOSE_DIVISION SOFTWARE"""


# A piece is what `__include` names, and a header what `#include` does.
_Kind = Literal["module", "piece", "header", "cuda header"]


@dataclass
class _Part:
    kind: _Kind
    owner: int
    """The part that is its module."""
    origin: str
    text: str = ""


@functools.cache
def _replacements(prefix: str, files: str = "*.slang") -> dict[str, str]:
    """Each built-in name that the library has a twin for under this prefix, and the twin."""
    text = "".join(path.read_text("utf-8") for path in (slang.SHADERS / "users").glob(files))
    names = re.findall(r"\b(si_\w+?)(?:Attribute)?\b", text.replace("\nUNARY(", "\nsi_"))
    pairs = ((RENAMED.sub("", name), name) for name in sorted(names))
    return {plain: name for plain, name in pairs if plain and name == prefix + plain}


class Sources:
    def __init__(
        self,
        text: str,
        path: Path | None,
        defines: Mapping[str, object],
        include_paths: Sequence[Path],
        fast_math: bool,
        flags: Flags,
        with_resources: bool = True,
    ) -> None:
        self.flags, self.stem = flags, path.stem if path else None
        self._twins = _replacements("si_") | (_replacements("si_fast_") if fast_math else {})
        lines = ["#ifdef CPU", *(f"#define {a} {b}" for a, b in _replacements("si_cpu_").items())]
        lines += ["#endif", *(f"#undef {name}" for name in _OUR_MACROS.split())]
        self._defines = [f"#define {name} {text}" for name, text in _checked(defines).items()]
        lines += map(self.renamed, self._defines)
        self._macros = "\n".join([*lines, ""])
        own = [path.parent] if path else []
        slangpy = slang.library_path().parent
        self._search = [*own, *include_paths, slangpy / "slang", slangpy / "shaders"]
        self._parts: list[_Part] = []
        self._numbers: dict[tuple[Path | None, str], int] = {}
        self._add(text, path, "module", 0)
        contents = [(part.kind, part.owner, part.text) for part in self._parts]
        self.digest = digest(contents, self._macros, flags)[:12]
        # Tuning records know kernels by names that hold the digest, so what follows stays out.
        faults = "".join(f"#undef {name.upper()}\n" for name in (*get_args(DriverFault), "d3d12"))
        self._macros = faults + self._macros

        folder = str((slangpy / "slang").resolve())
        self._slangpys = {at for at, x in enumerate(self._parts) if x.origin.startswith(folder)}
        self.imports_slangpy = bool(self._slangpys)
        own_parts = (x.text for at, x in enumerate(self._parts) if at not in self._slangpys)
        words = set(re.findall(r"\w+", " ".join(map(code_of, [*own_parts, self._macros]))))
        resources = self._resources() if with_resources else {}
        self.has_resources = not words.isdisjoint(resources)
        self._twins |= resources
        self._macros = _WORD.sub(lambda word: resources.get(word[0], word[0]), self._macros)
        self._needs_slangpy = not (words - resources.keys()).isdisjoint(self._slangpys_names())
        self.module = f"module{self.digest}{'' if with_resources else '_plain'}"
        """The name under which it is checked and reflected."""

    def _resources(self) -> dict[str, str]:
        """Without SlangPy's module, a `Tensor` is the user's own."""
        files = ["buffers", "textures", "cooperative", "smoothstep"]
        files += ["tensors"] if self.imports_slangpy else []
        found = (_replacements("si_", f"resources/{each}.slang") for each in files)
        return {name: twin for each in found for name, twin in each.items()}

    def _slangpys_names(self) -> set[str]:
        text = "\n".join(self._parts[at].text for at in self._slangpys)
        return {"atomicAdd", *("".join(each) for each in _PUBLIC.findall(text))}

    def renamed(self, text: str) -> str:
        """Macros would do, but Slang would report an error at the macro and not at its use."""
        return _WORD.sub(lambda word: self._twins.get(word[0], word[0]), text)

    @functools.cached_property
    def _texts(self) -> list[str]:
        """Each part's, and then the macros."""
        return [*map(self._text_of, range(len(self._parts))), self._macros]

    def _text_of(self, number: int) -> str:
        part = self._parts[number]
        if number in self._slangpys:  # It takes Slang a second, and most need only our tensors.
            return part.text if self._needs_slangpy else ""
        text = part.text if part.kind == "cuda header" else self.renamed(part.text)
        return editions.without_entry_points(text)

    @functools.cached_property
    def _outline(self) -> Outline:
        return Outline(self._texts)

    @functools.cached_property
    def code(self) -> str:
        """Of all files, without comments and strings."""
        return "\n".join(map(code_of, self._texts))

    @functools.cached_property
    def given_derivatives(self) -> set[str]:
        """The functions that a `[BackwardDerivativeOf]` or its kin names."""
        return set(re.findall(r"DerivativeOf\s*\(\s*(?:\w+(?:\.|::))*(?:si_)?(\w+)", self.code))

    def code_behind(self, function: str) -> list[str]:
        """That of each declaration of the user's which a call of the function may lead to."""
        slangpy = str(slang.library_path().parent.resolve())
        foreign = {at for at, part in enumerate(self._parts) if part.origin.startswith(slangpy)}
        reached = self._outline.reached_from(re.findall(r"\w+", function))
        own = (each for each in reached if each.file not in foreign)
        return [code_of(self._texts[each.file][each.span]) for each in own]

    def with_variables(self, types: Mapping[str, str], constants: Mapping[str, str]) -> list[str]:
        """Texts for `files`, in which those shader parameters are statics, and those constants
        have values.
        """
        return variables.redeclared(self._texts, self._outline, types, constants)

    def as_one_text(self, constants: Mapping[str, str]) -> str:
        """In the user's own words, with each file in the place of the first reference to it."""
        texts, seen = self.with_variables({}, constants), {0}
        plain = {twin: name for name, twin in self._twins.items()}

        def contents(reference: re.Match[str]) -> str:
            if (number := int(reference[1] or 0)) in seen:
                return ""
            seen.add(number)
            return _REWRITTEN.sub(contents, texts[number])

        text = "\n".join([*self._defines, _REWRITTEN.sub(contents, texts[0])])
        return _WORD.sub(lambda word: plain.get(word[0], word[0]), text)

    def tailored(self, function: str, mode: str, texts: Sequence[str]) -> list[str] | None:
        """Other texts for `files`, or None if there is nothing to change."""
        outline = self._outline if texts == self._texts else Outline(texts)
        edited = editions.tailored(texts, outline, re.findall(r"\w+", function), mode)
        return None if edited == texts else edited

    def _add(self, text: str, path: Path | None, kind: _Kind, owner: int) -> None:
        number = self._numbers[path, kind] = len(self._parts)
        part = _Part(kind, number if kind == "module" else owner, str(path or "<source>"))
        self._parts.append(part)
        rewrite = functools.partial(self._rewrite, [path.parent] if path else [], part)
        text = _REFERENCE.sub(rewrite, text.replace("\0", ""))
        part.text = text if kind == "cuda header" else self.renamed(text)

    def _rewrite(self, beside: list[Path], within: _Part, reference: re.Match[str]) -> str:
        """What cannot be found is left for Slang to report, since it may be under `#if 0`."""
        verb = reference["verb"]
        if verb in ("module", "implementing"):
            return f"{verb} {_OWNER};"
        names = [reference["header"] or reference["file"] or reference["module"].replace(".", "/")]
        kind: _Kind = "piece" if verb == "__include" else "module"
        if verb:
            stem = names[0].removesuffix(".slang")
            names = [f"{stem}.slang", f"{stem.replace('_', '-')}.slang"]
        else:  # One within a string is for the CUDA compiler.
            for_cuda = within.kind == "cuda header" or reference["open"].startswith("\\")
            kind = "cuda header" if for_cuda else "header"
        candidates = (folder / name for folder in (*beside, *self._search) for name in names)
        path = next((each.resolve() for each in candidates if each.is_file()), None)
        if path is None:
            return reference[0]
        if (path, kind) not in self._numbers:
            self._add(read(path), path, kind, within.owner)
        number = self._numbers[path, kind]
        if verb:
            return f"{verb} {_OWNER if kind == 'piece' else _LIBRARY}_{number};"
        quote = reference["open"].replace("<", '"')
        return f"#include {quote}{_LIBRARY}_{number}.h{quote}"

    def files(
        self, name: str, addition: str = "", texts: Sequence[str] | None = None
    ) -> dict[str, File]:
        """The module under this name, with more code that sees all of its own."""
        pairs = [*zip(self._parts, texts or self._texts, strict=False)]
        # Imports and headers are shared by all functions for which they read the same.
        shared = [text for part, text in pairs if part.owner or part.kind.endswith("header")]
        library, files = f"user{digest(self.module, shared)[:12]}", {}
        imports = "import users;\n" + ("import users_resources;\n" if self.has_resources else "")
        for number, (part, own) in enumerate(pairs):
            owner = f"{library}_{part.owner}" if part.owner else name
            text = File(own.replace(_LIBRARY, library).replace(_OWNER, owner), part.origin)
            if part.kind.endswith("header"):
                files[f"{library}_{number}.h"] = text
                continue
            # The user's text is a file of its own, to keep its line numbers.
            stem = owner if part.kind == "module" else f"{owner}_{number}"
            added = "" if number else addition
            around = f'{self._macros}#include "{stem}.text"\n{imports}{added}'
            files |= {
                f"{stem}.text": text,
                f"{stem}.slang": File(around, f"<calls into {part.origin}>"),
            }
        return files


def read(path: Path) -> str:
    """Some editors on Windows save UTF-16."""
    try:
        is_wide = path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return path.read_text(encoding="utf-16" if is_wide else "utf-8-sig", errors="replace")
    except OSError as error:
        raise OptionError(f"The Slang file {path} cannot be read: {error.strerror}.") from None


def _checked(defines: Mapping[str, object]) -> dict[str, str]:
    texts = {
        name: str(value).lower() if isinstance(value, bool) else "" if value is None else str(value)
        for name, value in defines.items()
    }
    for name, text in texts.items():
        if not str(name).isidentifier():
            raise OptionError(f"The name of a define is an identifier, and {name!r} is not one.")
        if re.search(r"[\r\n\0]|/\*|\\\s*$", text):
            raise OptionError(
                f"The define {name} would not end with its line: {text!r}. Put it in a header."
            )
    return texts
