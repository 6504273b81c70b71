"""Where a graph's plans and code come from: a tuning record, a bundle, the store, or the compiler."""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from dnnjit import _settings, cache
from dnnjit._errors import CompileError, DeviceError
from dnnjit._forking import NO_FORK
from dnnjit._spec import GraphSpec
from dnnjit.backends import Target
from dnnjit.backends.choice import Choice
from dnnjit.cache.entries import digest
from dnnjit.compiler import winners
from dnnjit.compiler.families import Family, Variant
from dnnjit.compiler.recipe import Recipe
from dnnjit.compiler.winners import Winners
from dnnjit.runtime.devices import cpu
from dnnjit.runtime.devices.base import Device
from dnnjit.runtime.plan import Plan

if TYPE_CHECKING:
    from dnnjit.compiler.planning import Planner

_PARTLY = " (partly)"  # after a model's name, in the record of a plan that has kernels which were never timed


def _plain(given: Any) -> object:
    if dataclasses.is_dataclass(given):
        return {field.name: getattr(given, field.name) for field in dataclasses.fields(given)}
    if isinstance(given, set | frozenset):
        return sorted(given, key=repr)
    return given.name if isinstance(given, enum.Enum) else getattr(given, "__qualname__", None) or repr(given)


@functools.lru_cache(256)
def _text(given: Any) -> str:
    """The same in every process, unlike the repr of a set."""
    return json.dumps(given, default=_plain)


def _tag(given: Any) -> str:
    """The fields that differ from their defaults, so that a later release's new fields leave old keys as they are."""
    changed = {name: value for name, value in vars(given).items() if value != getattr(type(given)(), name)}
    return digest(json.dumps(changed, default=_plain, sort_keys=True), 12) if changed else "default"


def _recipe(planner: Planner, choice: Choice, by_key: Mapping[str, Choice] | None = None) -> Recipe:
    with NO_FORK:  # Jinja's caches have locks
        return planner.recipe(choice, by_key)


def _from_winners(planner: Planner, model: str, known: Winners) -> dict[str, Recipe]:
    """A graph's record, if any of its kernels that have a choice was tuned in another graph."""
    are_known = [unit.key in known for unit in planner.units if unit.has_choices]
    if not any(are_known):
        return {}
    recipe = _recipe(planner, Choice(), {key: winner.choice for key, winner in known.items()})
    return {model if all(are_known) else model + _PARTLY: recipe}


class Provider:
    """For one graph on one device."""

    def __init__(
        self, spec: GraphSpec, is_dynamic: bool, device: Device, carried: Sequence[cache.Bundle], hints: Choice
    ) -> None:
        self.family, self.device = Family(spec, is_dynamic), device
        self._is_gpu = not isinstance(device, cpu.CpuDevice)
        # Only a hint to the CPU's schedules. A bundle's plan serves whether or not it was made with it.
        self._hints = Choice() if self._is_gpu else hints
        self.variant = self.family.variant(self._is_gpu)
        self._looked_up: dict[str, Recipe | None] = {}  # what the store said of a plan that is about to be asked for
        self._carried, self._bundles = carried, [*carried, *cache.current_bundles()]
        # The kinds of code that the device runs, the one that it compiles first.
        if isinstance(device, cpu.CpuDevice):
            self._platforms = [target.name for target in device.targets]
        else:
            self._platforms = ["sim-" * device.name.startswith("sim:") + device.architecture.partition(":")[0]]
        if self.family.has_products and not spec.named and self._bundles and not self._is_in(self._bundles):
            self._use_a_narrower_family()

    def _use_a_narrower_family(self) -> None:
        """If a bundle has it. Those from before sizes could be products hold the reshaped sizes as constants."""
        wider = self.family, self.variant
        self.family = Family(self.family.spec, True, has_products=False)
        self.variant = self.family.variant(self._is_gpu)
        if not self._is_in(self._bundles):
            self.family, self.variant = wider

    def _plan(self, recipe: Recipe) -> Plan:
        return Plan(recipe, self.family.spec, self.family.sizes(self.variant), self.device)

    def _bundle_key(self, kind: str, platform: str, variant: Variant, detail: str) -> str:
        return f"{kind}/{self.family.key}/{platform}/{_tag(variant)}/{detail}"

    def _bundled(self, kind: str, variant: Variant, detail: str) -> Recipe | None:
        for platform in self._platforms:
            for bundle in self._bundles:
                if data := bundle.get(self._bundle_key(kind, platform, variant, detail)):
                    if recipe := Recipe.from_bytes(data):
                        cache.count("hits")
                        return recipe
                    bundle.warn("has plans in a format that this dnnjit does not read")
        return None

    def _key(self, kind: str, variant: Variant, circumstances: dict[str, str]) -> cache.Key:
        ops = dict.fromkeys(
            node.attrs["mode"].lower() if node.op == "pointwise" else node.op for node in self.family.spec.nodes
        )
        label = f"{kind} of graph {self.family.spec.key[:12]} ({' '.join(list(ops)[:6])}) for {self._platforms[0]}"
        common = {"the range of sizes": _text(variant), "dnnjit's code or templates": cache.fingerprint()}
        return cache.Key(kind, self.family.key[:32], circumstances | common, label)

    def _missing(self, error: CompileError) -> CompileError:
        """Say which graph it was that no bundle held."""
        if not self._bundles or error.log:
            return error
        names = " or ".join(bundle.name for bundle in self._bundles)
        message = f"graph {self.family.spec.key[:12]} for {self._platforms[0]} is not in {names}, and {error}"
        return CompileError(message, error.source, error.options)

    def _target(self) -> Target:
        try:
            return self.device.target
        except CompileError as error:  # what a target can do may depend on its compiler
            raise self._missing(error) from None

    def planner(self, variant: Variant | None = None) -> Planner:
        from dnnjit.compiler.planning import Planner  # a hit never loads fusion or the emitters

        target = self._target()
        with NO_FORK:
            return Planner(self.family, variant or self.variant, target, self._hints)

    def _plan_key(self, choice: Choice, variant: Variant) -> cache.Key:
        choice = choice.with_hints(self._hints)
        return self._key("plan", variant, {"the target": _text(self._target()), "the knobs or notes": _text(choice)})

    def _stored_recipe(self, key: cache.Key) -> Recipe | None:
        if key.text in self._looked_up:
            return self._looked_up.pop(key.text)
        return Recipe.from_bytes(data) if (data := cache.find(key)) else None

    def _fresh_recipe(self, choice: Choice, variant: Variant, planner: Planner | None = None) -> Recipe:
        if recipe := self._stored_recipe(key := self._plan_key(choice, variant)):
            return recipe
        recipe = _recipe(planner or self.planner(variant), choice)
        cache.current_store().put(key.text, recipe.to_bytes(), key.label)
        return recipe

    def mixed_plan(self, planner: Planner, choice: Choice, by_key: Mapping[str, Choice]) -> Plan:
        """With other choices for some of its units."""
        return self._plan(_recipe(planner, choice, by_key))

    def plan(self, choice: Choice) -> Plan:
        """It is not yet built."""
        bundled = self._bundled("plan", self.variant, "default") if self._bundles and choice == Choice() else None
        return self._plan(bundled or self._fresh_recipe(choice, self.variant))

    def sizes_for(self, named: Sequence[int], strides: Mapping[int, Sequence[int]]) -> dict[str, int] | None:
        """As `Family.resized`, if this graph's plans serve that member."""
        sizes = self.family.resized(named, strides)
        return sizes if sizes is not None and self.family.variant(self._is_gpu, sizes) == self.variant else None

    def compile_other_variants(self) -> None:
        """So that no later size stalls, short of those that need 64-bit offsets."""
        others = [x for x in self.family.variants(self._is_gpu) if x != self.variant and not x.is_wide]
        if others and not self._is_in(self._bundles) and not _settings.flag("DNNJIT_NO_COMPILE"):
            recipes = (self._recorded(x) or (self._fresh_recipe(Choice(), x), True) for x in others)
            self._compile([source for recipe, _ in recipes for source in recipe.sources])

    def _records_key(self, variant: Variant) -> cache.Key:
        return self._key("tuning", variant, {"the target": self._platforms[0]})

    def _records(self, variant: Variant) -> dict[str, str]:
        """For each model of device, the recipe that won on it."""
        records: dict[str, str] = json.loads(cache.current_store().get(self._records_key(variant).text) or "{}")
        return records

    def _is_in(self, bundles: Sequence[cache.Bundle]) -> bool:
        keys = (self._bundle_key("plan", platform, self.variant, "default") for platform in self._platforms)
        return bool(bundles) and any(key in bundle.keys for key in keys for bundle in bundles)

    def tuned_plan(self) -> tuple[Plan, bool] | None:
        """With whether all of its kernels were timed."""
        if self._is_in(self._carried):
            return None  # a serialized graph runs by the plan that it came with
        is_bundled, model = self._is_in(self._bundles), self.device.model
        if self._bundles and (recipe := self._bundled("tuning", self.variant, digest(model, 12))):
            return self._plan(recipe), True
        # The bundle serves without touching the store, which may be out of reach.
        is_confined = is_bundled and _settings.flag("DNNJIT_NO_COMPILE")
        if not is_confined and (found := self._recorded(self.variant, may_plan=not is_bundled)):
            return self._plan(found[0]), found[1]
        recipe = self._bundled("tuning", self.variant, digest(model + _PARTLY, 12)) if is_bundled else None
        return (self._plan(recipe), False) if recipe else None

    def _recorded(self, variant: Variant, may_plan: bool = True) -> tuple[Recipe, bool] | None:
        whole, partly, records = self.device.model, self.device.model + _PARTLY, self._records(variant)
        if may_plan and whole not in records and partly not in records:
            records = self._first_record(variant)
        record = records.get(whole) or records.get(partly)
        recipe = Recipe.from_bytes(record.encode()) if record else None
        return (recipe, whole in records) if recipe else None

    def _first_record(self, variant: Variant) -> dict[str, str]:
        """Only a graph that has no plan yet looks for its kernels' winners, so that a hit reads nothing more."""
        key = self._plan_key(Choice(), variant)
        recipe = self._looked_up[key.text] = self._stored_recipe(key)
        if recipe or not (known := self.known_winners()):
            return {}
        if found := _from_winners(planner := self.planner(variant), self.device.model, known):
            del self._looked_up[key.text]
            return self._record(variant, found)
        self._looked_up[key.text] = self._fresh_recipe(Choice(), variant, planner)
        return {}

    def _record(self, variant: Variant, recipes: Mapping[str, Recipe]) -> dict[str, str]:
        key, store = self._records_key(variant), cache.current_store()
        with store.claim(key.text):
            records = self._records(variant) | {name: x.to_bytes().decode() for name, x in recipes.items()}
            records = {
                name: x for name, x in records.items() if name.removesuffix(_PARTLY) not in records.keys() - {name}
            }
            store.put(key.text, json.dumps(records).encode(), key.label)
        return records

    def remember(self, winner: Plan) -> None:
        self._record(self.variant, {self.device.model: winner.recipe})

    def _winners_key(self) -> cache.Key:
        circumstances = {"the target": self._platforms[0], "dnnjit's code or templates": cache.fingerprint()}
        return cache.Key("tuning", "kernels", circumstances, f"tuning of kernels for {self._platforms[0]}")

    def _all_winners(self) -> dict[str, Winners]:
        return winners.from_bytes(cache.current_store().get(self._winners_key().text))

    def known_winners(self) -> Winners:
        """Of every kernel that has been tuned on this model of device, in any graph."""
        return self._all_winners().get(self.device.model, {})

    def remember_winners(self, found: Winners) -> None:
        key, store = self._winners_key(), cache.current_store()
        with store.claim(key.text):
            by_model = self._all_winners()
            by_model[self.device.model] = by_model.get(self.device.model, {}) | found
            store.put(key.text, winners.to_bytes(by_model), key.label)

    def _bundled_binaries(self, sources: Sequence[str]) -> Iterator[tuple[cache.Bundle, list[bytes]]]:
        for platform in self._platforms if self._bundles else ():
            keys = [f"code/{platform}/{digest(source)}" for source in sources]
            for bundle in self._bundles:
                if bundle.keys.issuperset(keys) and len(found := list(filter(None, map(bundle.get, keys)))) == len(
                    keys
                ):
                    yield bundle, found

    def _compile(self, sources: Sequence[str]) -> dict[str, bytes]:
        try:
            return dict(zip(sources, cache.binaries_for(self.device.compiler, sources)))
        except CompileError as error:
            raise self._missing(error) from error.__cause__

    def _load_bundled(self, plan: Plan) -> bool:
        for bundle, binaries in self._bundled_binaries(plan.recipe.sources):
            try:
                plan.load(binaries)
            except DeviceError as error:
                bundle.warn(f"has code that does not load here ({error}), so it is compiled afresh")
            else:
                cache.count("hits", len(binaries))
                return True
        return False

    def build(self, plans: Sequence[Plan]) -> None:
        """Give the plans their code. What must be compiled is compiled together."""
        unbuilt = [plan for plan in plans if plan.binaries is None and not self._load_bundled(plan)]
        if unbuilt:
            binaries = self._compile([source for plan in unbuilt for source in plan.recipe.sources])
            for plan in unbuilt:
                plan.load([binaries[source] for source in plan.recipe.sources])
        if not self._is_gpu:
            cpu.pool(self._bundles)

    def _entries(self, recipes: dict[str, Recipe]) -> dict[str, bytes]:
        binaries: dict[str, bytes] = {}
        for recipe in recipes.values():
            binaries.update(zip(recipe.sources, next(self._bundled_binaries(recipe.sources), (None, ()))[1]))
        if missing := [source for recipe in recipes.values() for source in recipe.sources if source not in binaries]:
            binaries |= self._compile(missing)
        entries = {key: recipe.to_bytes() for key, recipe in recipes.items()}
        entries |= {f"code/{self._platforms[0]}/{digest(source)}": binary for source, binary in binaries.items()}
        return entries if self._is_gpu else entries | {cpu.POOL_KEY: cpu.pool(self._bundles)[0]}

    def entries_for_plan(self, plan: Plan) -> dict[str, bytes]:
        """A bundle's entries that make this the graph's default plan."""
        return self._entries({self._bundle_key("plan", self._platforms[0], self.variant, "default"): plan.recipe})

    def entries_for_family(self) -> dict[str, bytes]:
        """A bundle's entries for the default plan of every variant, and for the plans that tuning chose."""
        recipes, by_model = {}, self._all_winners()
        if not self._is_gpu:  # its schedules depend on the model's threads
            by_model = {model: known for model, known in by_model.items() if model == self.device.model}
        for variant in self.family.variants(self._is_gpu):
            key = self._bundle_key("plan", self._platforms[0], variant, "default")
            planner = self.planner(variant) if by_model else None
            recipes[key] = self._fresh_recipe(Choice(), variant, planner)
            records = self._records(variant)
            for model, known in by_model.items():
                if planner and model not in records and (found := _from_winners(planner, model, known)):
                    records = self._record(variant, found)
            for name, record in records.items():
                if recipe := Recipe.from_bytes(record.encode()):
                    recipes[self._bundle_key("tuning", self._platforms[0], variant, digest(name, 12))] = recipe
        return self._entries(recipes)
