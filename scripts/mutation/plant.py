"""Rewrites sources so that one build holds every mutant, and the environment picks one."""

import re
from dataclasses import dataclass
from pathlib import Path

from .kernel_faults import KERNEL_FAULTS

SWITCH = """#pragma once
#include <omp.h>
#include <cstdlib>
inline bool mutant(int id) {
  static const int chosen = std::getenv("MUTANT") ? std::atoi(std::getenv("MUTANT")) : -1;
  return id == chosen;
}
"""

ROW_WRAPPERS = """
struct always { static bool holds(const auto&...) { return true; } };
template <class Fact, int Off, int On, int Only = -2>
struct Gate : Guard<Gate<Fact, Off, On, Only>> {
  static bool holds(const auto&... all) {
    if (Only != -2) return mutant(Only) && Fact::holds(all...);
    return !mutant(Off) && (mutant(On) || Fact::holds(all...));
  }
};
template <class Deed, int Idle>
struct Lazy : Act<Lazy<Deed, Idle>> {
  static void perform(const auto& event, const Policy& policy, Memory& memory) {
    if (!mutant(Idle)) Deed::perform(event, policy, memory);
  }
};
"""

SWITCH_INCLUDE = '#include "mutant.hpp"\n'
NEVER = -2


@dataclass(frozen=True)
class Mutant:
    """A fault. `part` decides which checks are run against it."""

    part: str
    what: str


class Planter:
    """Numbers each mutant by its place in `mutants`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.mutants: list[Mutant] = []
        self.sources: dict[str, str] = {}
        self._plant_rows()
        self._plant_guards()
        self._plant_statements("scaler/machine/actions.hpp", "machine")
        for part in ("classic", "measured", "baseline", "headroom", "incurable", "clipping"):
            self._plant_statements(f"scaler/estimators/{part}.hpp", "estimator")
        self._plant_kernel_faults()

    def _read(self, path: str) -> str:
        return self.sources.get(path) or SWITCH_INCLUDE + (self.root / path).read_text()

    def _add(self, part: str, what: str) -> int:
        self.mutants.append(Mutant(part, " ".join(what.split())))
        return len(self.mutants) - 1

    def _plant_rows(self) -> None:
        def mutate(row: re.Match[str]) -> str:
            source, event, target, action, guard = row.groups()

            def add(what: str) -> int:
                return self._add("machine", f"row {source} {event} [{guard}]: {what}")

            fact = "always" if guard == "none" else guard
            off = add("dropped")
            on = NEVER if guard == "none" else add("guard ignored")
            deed = f"Lazy<{action}, {add('action left out')}>"
            gate = f"Gate<{fact}, {off}, {on}>"
            rows = f"Row<{source}, {event}, {target}, {deed}, {gate}>"
            if target == "none":
                return rows
            stay = add("stays in its state")
            return (
                f"Row<{source}, {event}, {target}, {deed}, Gate<{gate}, {stay}, {NEVER}>>, "
                f"Row<{source}, {event}, none, {deed}, Gate<{fact}, {NEVER}, {NEVER}, {stay}>>"
            )

        path = "scaler/machine/table.hpp"
        rows = r"Row<(\w+), +(\w+), +(\w+), +(\w+), +(.*)>(?=,?$)"
        text = re.sub(rows, mutate, self._read(path), flags=re.MULTILINE)
        self.sources[path] = text.replace("using Table =", ROW_WRAPPERS + "using Table =")

    def _plant_guards(self) -> None:
        def mutate(guard: re.Match[str]) -> str:
            name, condition = guard[1], " ".join(guard[2].split())
            variants = ["true", "false"]
            if " && " in condition:
                terms = condition.split(" && ")
                variants += [" && ".join(t for t in terms if t != gone) for gone in terms]
            for old, new in ((" > ", " >= "), (" >= ", " > "), (" < ", " <= ")):
                if old in condition:
                    variants.append(condition.replace(old, new))
            for variant in variants:
                number = self._add("machine", f"guard {name} is: {variant}")
                condition = f"mutant({number}) ? ({variant}) : {condition}"
            return f"SCALEKEEPER_GUARD({name}, {condition});"

        path = "scaler/machine/guards.hpp"
        guards = r"^SCALEKEEPER_GUARD\(\s*(\w+),([^;]*)\);"
        self.sources[path] = re.sub(guards, mutate, self._read(path), flags=re.MULTILINE)

    def _plant_statements(self, path: str, part: str) -> None:
        """Leaves out each statement, but for declarations and a function's last return."""
        text = re.sub(r"\s*//.*", "", self._read(path))

        def mutate(statement: re.Match[str]) -> str:
            if statement[2].startswith(("const ", "return ", "static ", "std::", "::")):
                return statement[0]
            function = re.findall(r"struct (\w+) :|HD \S+ (after_\w+)\(", text[: statement.start()])
            place = "".join(function[-1]) if function else Path(path).stem
            number = self._add(part, f"{place}: without `{statement[2]}`")
            return f"{statement[1]}if (!mutant({number})) {{ {statement[2]} }}"

        self.sources[path] = re.sub(r"(?<=[;{}])(\n+ {4,})([^;{}\s][^;{}]*;)", mutate, text)

    def _plant_kernel_faults(self) -> None:
        for what, path, original, faulty in KERNEL_FAULTS:
            pattern = r"\s+".join(map(re.escape, original.split()))
            text = self._read(path)
            places = list(re.finditer(pattern, text))
            if len(places) != 1:
                raise SystemExit(f"{path} has `{original}` {len(places)} times, not once")
            part = "cuda" if "/cuda/" in path else "cpu"
            switch = f"mutant({self._add(part, what)})"
            planted = faulty.replace("FAULT", switch).replace("SAME", original)
            self.sources[path] = text[: places[0].start()] + planted + text[places[0].end() :]
