"""Gives each local variable in Slang's HLSL a zero before its value.

DXC 1.9 drops the copy of an array or a struct whose target is written only once, even if its source
changes afterwards. And DXIL may not read an undefined value, even for a result that is never used.
"""

import re

_FUNCTION = re.compile(r"\)\n\{\n.*?^\}", re.MULTILINE | re.DOTALL)
_LOCAL = re.compile(
    r"^( +)(?!return )(\w+(?:<.*?>)?) +(\w+)((?:\[int\(\d+\)\])*)(?: = (.*))?;$", re.MULTILINE
)


def cleared(code: str) -> str:
    structs = set(re.findall(r"^struct (\w+)", code, re.MULTILINE))

    def declared(local: re.Match[str]) -> str:
        indent, kind, name, shape, value = local.groups()
        zero = f"{indent}{kind} {name}{shape} = ({kind}{shape})0;"
        if value is None:
            return zero
        if not shape and kind not in structs and not re.fullmatch(r"\w+\dx\d", kind):
            return local[0]
        if value.startswith("{"):
            return f"{zero} {{ {kind} listed{shape} = {value}; {name} = listed; }}"
        return f"{zero} {name} = {value};"

    return _FUNCTION.sub(lambda body: _LOCAL.sub(declared, body[0]), code)
