"""Running a built plan on a variant pack."""

from __future__ import annotations

import contextlib
import copy
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dnnjit._errors import DeviceError, GraphError
from dnnjit._spec import Role
from dnnjit.compiler.families import Family
from dnnjit.compiler.memory import rounded_up
from dnnjit.compiler.recipe import Step
from dnnjit.ir.layouts import packed
from dnnjit.runtime import arrays, indices, staging
from dnnjit.runtime.arrays import ANY_GPU, DATA_POINTERS, HOST, Array
from dnnjit.runtime.buffer import Buffer
from dnnjit.runtime.devices.base import BadIndexError
from dnnjit.runtime.devices.cpu import CpuDevice
from dnnjit.runtime.handle import Handle, checked
from dnnjit.runtime.launcher import Frame, Launcher
from dnnjit.runtime.pack import Port, Span, check_overlap, place_name
from dnnjit.runtime.plan import Plan
from dnnjit.runtime.preparation import Shared, prepare, split_constant_work
from dnnjit.runtime.ragged import RaggedPort
from dnnjit.runtime.workspace import Arenas

Pack: TypeAlias = Mapping[Any, Any]

UNUSED, AMBIGUOUS = -1, -2
_ndarray = np.ndarray


class Names(NamedTuple):
    positions: Mapping[object, int]  # for every tensor, uid and name: a position, UNUSED or AMBIGUOUS
    labels: Sequence[str]


class Executor:
    """What `Graph.bind` gives. Call it, from any thread, with the rest of the variant pack."""

    def __init__(
        self,
        plan: Plan,
        names: Names,
        handle: Handle,
        constants: Pack | None = None,
        shared: Shared | None = None,
        replays: bool = False,
    ) -> None:
        """With `replays`, launches whose arguments recur are captured as one graph."""
        device = plan.device
        if not device.can_execute:
            raise DeviceError(f"{device.name} can be built for, but not run on: use hip, cuda or sim:{device.name}")
        self._plan, self._names, self._handle, self._device = plan, names, handle, device
        self._is_host = device.dlpack == HOST
        self._in_place = {(pair[0], pair[1]) for pair in plan.recipe.in_place}
        has_flag = any(x.kind == "flag" for step in plan.steps for x in step.arguments)
        self._suspicion = indices.suspicion(plan.spec, names.labels) if has_flag else ""
        lenient = indices.only_looked_up(plan.spec) if has_flag else ()
        self._ports: list[Port] = []
        for at, (spec, label) in enumerate(zip(plan.tensors, names.labels)):
            alignment = spec.dtype.itemsize if isinstance(device, CpuDevice) or at in lenient else spec.alignment
            self._ports.append((Port if spec.ragged_offset is None else RaggedPort)(at, spec, label, device, alignment))
        self._fixed: dict[int, int] = {}  # the slots' contents for bound tensors, by position
        self._capacities: dict[int, int] = {}  # of those that are ragged
        self._bound_outputs: dict[object, object] = {}
        self._bound_spans: list[Span] = []
        self._kept: list[object] = []
        steps, placed = (plan.steps, {}) if constants is None else self._bind(constants, shared)
        self._launcher = Launcher(plan, steps, placed, replays)

        slots = self._launcher.tensor_slots
        self._wanted = [self._ports[at] for at in sorted(slots) if at not in self._fixed]
        self._slots = [slots[port.position] for port in self._wanted]
        places = {port.position: at for at, port in enumerate(self._wanted)}
        self._places = {key: places[position] for key, position in names.positions.items() if position in places}
        self._blank: list[Any] = [None] * len(self._wanted)
        # A call's contents end with the capacities of these.
        self._ragged = [at for at, port in enumerate(self._wanted) if port.is_ragged]
        self._slots += [self._launcher.capacity_slots[self._wanted[at].position] for at in self._ragged]
        self._start()

    def _start(self) -> None:
        self._frames = [self._new_frame()]
        self._arenas = Arenas(self._device, self._launcher.workspace_bytes)
        self._stages: dict[tuple[int, int], Arenas] = {}

    def _resized(self, family: Family, sizes: Mapping[str, int]) -> Executor:
        """For another member of the plan's family, with the same code and prepared weights. It takes no workspace."""
        other, plan = copy.copy(self), self._plan.resized(family, sizes)
        other._plan, other._launcher = plan, self._launcher.resized(plan)
        other._wanted = [
            Port(x.position, plan.tensors[x.position], x.label, x.device, x.misalignment + 1)
            if family.varies(x.position)
            else x
            for x in self._wanted
        ]
        other._start()
        return other

    def _new_frame(self) -> Frame:
        frame = self._launcher.new_frame(self._fixed, self._suspicion)
        for position, capacity in self._capacities.items():
            for slot in self._launcher.capacity_slots[position]:
                frame.slots[slot] = capacity
        return frame

    def __call__(self, tensor_dict: Pack, workspace: Any = None, handle: Handle | None = None) -> None:
        try:
            items = tensor_dict.items()
        except AttributeError:
            raise GraphError(
                f"a variant pack maps tensors to arrays; it is not a {type(tensor_dict).__name__}"
            ) from None
        if self._bound_outputs:
            items = {**self._bound_outputs, **tensor_dict}.items()
        is_plain = self._is_host and handle is None and self._handle._device is not None
        stream = 0 if is_plain else self._stream(tensor_dict, handle)
        contents, places, wanted = self._blank.copy(), self._places, self._wanted
        located: dict[int, Array] = {}
        for key, given in items:
            if (at := places.get(key)) is None:
                self._check_unwanted(key, given)
                continue
            port = wanted[at]
            if contents[at] is not None:
                port.fail("is given twice")
            # The commonest case is written out here, since a call would be a good part of a small launch.
            if type(given) is _ndarray and (given.shape, given.strides, given.dtype) == port.numpy_layout:
                address = DATA_POINTERS[id(given) >> 3]
                if not address & port.misalignment and (not port.is_output or given.flags.writeable):
                    contents[at] = address
                    continue
            if port.is_by_value:
                contents[at] = port.bits(given)
            elif (address := port.quick_address(given)) and not address & port.misalignment:
                contents[at] = address
            else:
                array = located[at] = port.locate(given, stream)
                contents[at] = array.address
        base = self._workspace(workspace, stream) if workspace is not None and self._launcher.workspace_bytes else 0
        staged = located and {at: x for at, x in located.items() if self._must_stage(self._wanted[at], x)}
        others = self._wait_for(located.values(), stream) if located else ()
        ports = self._fit(located, contents) if self._ragged else self._wanted

        try:
            frame = self._frames.pop()
        except IndexError:
            frame = self._new_frame()
        try:
            if staged:
                self._run_staged(frame, ports, contents, base, stream, staged)
            else:
                if frame.checked != (contents, base):
                    self._check(ports, contents, base, {})
                    self._fill(frame, contents)
                    frame.checked = (contents, base)
                if self._launcher.workspace_bytes:
                    self._run(frame, base, stream)
                else:
                    frame.run(stream)
        except BadIndexError as error:
            raise BadIndexError(self._bad_index(ports, contents, stream) or str(error)) from None
        finally:
            self._frames.append(frame)
        for at, array in located.items() if located else ():
            if isinstance(array.owner, Buffer) and self._wanted[at].is_output:
                array.owner._mark_written(stream)
        for other in others:
            self._device.wait(other, stream)

    def _fit(self, located: Mapping[int, Array], contents: list[Any]) -> list[Port]:
        """Gives the ports with this call's sizes, and adds the ragged ones' capacities to its contents."""
        ports = [port.fitted(located[at]) if at in located else port for at, port in enumerate(self._wanted)]
        contents += [ports[at].capacity for at in self._ragged]
        return ports

    def _bad_index(self, ports: Sequence[Port], contents: Sequence[int], stream: int) -> str | None:
        """Which element raised the flag, if it is one of this call's."""
        addresses = self._fixed | {port.position: content for port, content in zip(ports, contents)}
        capacities = self._capacities | {port.position: port.capacity for port in ports if port.is_ragged}

        def read(position: int) -> NDArray[Any] | None:
            spec = self._plan.tensors[position]
            if spec.role is not Role.INPUT or position not in self._launcher.tensor_slots:
                return None
            if position in capacities:
                spec = replace(spec, dims=(capacities[position],), strides=(1,))
            return staging.fetched(self._device, spec, addresses[position], stream)

        return indices.Inquiry(self._plan.spec, self._names.labels, read, capacities).first_problem()

    def _wait_for(self, given: Iterable[Array], stream: int) -> set[int]:
        """Gives the other streams that the arrays' libraries work on, which in their turn must wait for this one."""
        others = {array.stream for array in given if array.stream is not None and array.stream != stream}
        for other in others:
            self._device.wait(stream, other)
        return others

    def _stream(self, pack: Pack, handle: Handle | None) -> int:
        handle = self._handle if handle is None else checked(handle)
        if handle.device.name != self._device.name:
            raise DeviceError(
                f"the graph was built for {self._device.name}, but the handle is for {handle.device.name}"
            )
        if handle._stream is not None:
            return handle._stream
        if not self._is_host and any(arrays.is_torch(given) and given.is_cuda for given in pack.values()):
            return int(sys.modules["torch"].cuda.current_stream(self._device.dlpack[1]).cuda_stream)
        return 0

    def _port(self, key: object, given: object) -> Port | None:
        """None for a tensor that needs nothing."""
        position = self._names.positions.get(key)
        if position is None:
            kind = "name" if isinstance(key, str) else "uid" if isinstance(key, int | np.integer) else None
            raise GraphError(
                f"no tensor of this graph has the {kind} {key!r}" if kind else f"{key!r} is not of this graph"
            )
        if position == AMBIGUOUS:
            raise GraphError(f"several tensors of this graph have the name {key!r}")
        if position == UNUSED:
            return None
        port = self._ports[position]
        if port.spec.role is Role.VIRTUAL:
            port.fail("is virtual, so it has no memory; call set_output(True) on it to get its values")
        if port.spec.role is Role.CONSTANT:
            if port.bits(given) != port.bits(port.spec.value):
                port.fail(f"is the constant {port.spec.value}; make it pass-by-value to give it another number")
            return None
        return port

    def _check_unwanted(self, key: object, given: object) -> None:
        if (port := self._port(key, given)) and port.position in self._fixed:
            port.fail("is already bound")

    def _must_stage(self, port: Port, array: Array) -> bool:
        return array.device != self._device.dlpack or bool(array.address & port.misalignment)

    def _workspace(self, given: Any, stream: int) -> int:
        """The aligned address, or 0 if dnnjit is to provide one."""
        if isinstance(given, int | np.integer):
            if not 0 <= given < 2**64:
                raise GraphError(f"the workspace was given the address {given}")
            return rounded_up(int(given))
        array, own = arrays.describe(given, stream), self._device.dlpack
        place = given._device.dlpack if isinstance(given, Buffer) else array.device
        if place == HOST and not self._is_host:
            return 0
        if place != own and (place != ANY_GPU or self._is_host):
            raise GraphError(f"the workspace is {place_name(place)}, but the graph runs on {self._device.name}")
        if (nbytes := math.prod(array.dims) * array.dtype.itemsize) < self._plan.workspace_size:
            raise GraphError(f"the workspace has {nbytes:,} bytes, but {self._plan.workspace_size:,} are needed")
        steps = zip(array.dims, array.strides, packed(array.dims))
        if not array.is_writable or any(dim > 1 and stride != dense for dim, stride, dense in steps):
            raise GraphError("the workspace must be writable and contiguous")
        return rounded_up(given._address(stream) if isinstance(given, Buffer) else array.address)

    def _check(self, ports: Sequence[Port], contents: list[Any], base: int, staged: Mapping[int, Array]) -> None:
        if None in contents:
            missing = [port.label for port, content in zip(self._wanted, contents) if content is None]
            raise GraphError(f"the variant pack lacks {', '.join(missing[:8])}{' and more' * (len(missing) > 8)}")
        # Host and device addresses never coincide: both vendors' runtimes use one address space.
        spans: list[Span] = [
            (address, address + port.spec.nbytes, port)
            for port, address in zip(ports, contents)
            if not port.is_by_value and port.capacity
        ]
        spans += self._bound_spans
        if base:
            spans.append((base, base + self._launcher.workspace_bytes, None))
        for a, b in check_overlap(spans, self._in_place):
            if any(ports[at] in (a, b) and array.device != HOST for at, array in staged.items()):
                a.fail(f"interleaves with {b.label}, so neither can be copied: declare the alignment that they have")

    def _fill(self, frame: Frame, contents: list[int]) -> None:
        frame.checked, table = None, frame.slots
        for slots, content in zip(self._slots, contents):
            for slot in slots:
                table[slot] = content

    def _run(self, frame: Frame, base: int, stream: int) -> None:
        if base or not self._launcher.workspace_bytes:
            if frame.workspace != base:
                self._launcher.set_workspace(frame, base)
            frame.run(stream)
        elif not self._is_host and (lent := self._device.borrow(self._launcher.workspace_bytes, stream)):
            self._run(frame, lent.address, stream)
        else:
            arena = self._arenas.get(stream)
            with arena.lock:
                self._run(frame, arena.address, stream)

    def _run_staged(
        self, frame: Frame, ports: Sequence[Port], contents: list[int], base: int, stream: int, staged: dict[int, Array]
    ) -> None:
        self._check(ports, contents, base, staged)
        device = self._device
        with contextlib.ExitStack() as locks:
            for at in sorted(staged):
                nbytes = ports[at].spec.nbytes
                if ports[at].is_ragged:  # Its size varies, and every stage is kept.
                    nbytes = max(nbytes, min(1 << nbytes.bit_length(), self._wanted[at].spec.nbytes))
                if (at, nbytes) not in self._stages:
                    self._stages[at, nbytes] = Arenas(device, nbytes, is_shared=False)
                arena = self._stages[at, nbytes].get(stream)
                locks.enter_context(arena.lock)
                contents[at] = arena.address
                staging.copy_in(device, ports[at], staged[at], arena.address, stream)
            self._fill(frame, contents)
            self._run(frame, base, stream)
            for at, array in staged.items():
                if ports[at].is_output:
                    staging.copy_out(device, ports[at], array, contents[at], stream)
            if any(array.device == HOST for array in staged.values()):
                device.synchronize(stream)

    def _bind(self, constants: Pack, shared: Shared | None) -> tuple[list[Step], dict[int, int]]:
        """Run the steps that depend only on the constants. Gives the rest, and where their prepared temporaries are."""
        plan, device, stream = self._plan, self._device, self._stream(constants, None)
        owners: dict[int, list[object]] = {}
        origins: dict[int, int] = {}  # as `_fixed`, before any staging
        fitted: dict[int, Port] = {}
        for key, given in constants.items():
            if (port := self._port(key, given)) is None:
                continue
            if port.position in self._fixed:
                port.fail("is given twice")
            if port.is_by_value:
                self._fixed[port.position] = origins[port.position] = port.bits(given)
                continue
            array = port.locate(given, stream)
            if port.is_output:
                self._bound_outputs[key] = given
                continue
            self._wait_for([array], stream)
            port = fitted[port.position] = port.fitted(array)
            if port.is_ragged:
                self._capacities[port.position] = port.capacity
            self._fixed[port.position] = origins[port.position] = array.address
            owners[port.position] = [array.owner]
            if self._must_stage(port, array):
                memory = device.allocate_for(port.spec.nbytes, stream)
                staging.copy_in(device, port, array, memory.address, stream)
                self._fixed[port.position], owners[port.position] = memory.address, [memory, array.owner]

        once, always = split_constant_work(plan, set(self._fixed))
        prepared = prepare(plan, once, always, self._fixed, origins, {} if shared is None else shared, stream)
        read = {x.of for step in always for x in step.arguments if x.kind == "tensor"}
        still_read = [at for at in owners if at in read]
        self._kept = [*prepared.values(), *(owners[at][0] for at in still_read)]
        self._bound_spans = [
            (self._fixed[at], self._fixed[at] + fitted[at].spec.nbytes, fitted[at])
            for at in still_read
            if fitted[at].capacity
        ]
        return always, {at: memory.address for at, memory in prepared.items()}
