"""`dnnjit selftest`: the checks of one device, as a report that can be pasted anywhere."""

from __future__ import annotations

import textwrap
import time
from collections.abc import Sequence
from dataclasses import asdict

from dnnjit._errors import Error
from dnnjit.cli.console import Status, counted, note, say, say_json
from dnnjit.selftest import Result, Session, check_names

_NO_STREAMS = "this device has no streams"


def _lines(result: Result) -> list[str]:
    verdict = "ok" if result.passed else "FAILED"
    lines = [f"{result.name:<20} {verdict:<7} {counted(len(result.cases), 'case')} in {result.seconds:.1f} s"]
    lines += [textwrap.indent(f"{case.name}: {case.detail}", "    ") for case in result.cases if not case.passed]
    return "\n".join(lines).splitlines()


def selftest(device: str | None, only: Sequence[str], time_limit: float, as_json: bool) -> Status:
    known, show, start = check_names(), note if as_json else say, time.perf_counter()
    if unknown := [name for name in only if name not in known]:
        raise Error(f"there is no check {unknown[0]!r}; the checks are {', '.join(known)}")
    if not time_limit > 0:
        raise Error(f"the time limit must be a positive number of seconds, not {time_limit:g}")
    wanted = [name for name in known if name in only or not only]
    results = []
    with Session(device, time_limit=time_limit) as session:
        machine, skipped = session.machine, [name for name in wanted if name in session.not_applicable]
        if skipped == wanted:
            raise Error(f"there is nothing to check on {machine['device']}: {_NO_STREAMS}")
        show(f"dnnjit selftest on {machine['device']}: {machine['model']} ({machine['architecture']})")
        for name, text in (machine["versions"] | machine["settings"]).items():
            show(f"  {name:<18} {text}")
        for name in wanted:
            if name in skipped:
                show(f"{name:<20} skipped {_NO_STREAMS}")
            else:
                results.append(session.run(name))
                for line in _lines(results[-1]):
                    show(line)
    passed, seconds = sum(result.passed for result in results), round(time.perf_counter() - start, 2)
    show(f"{passed} of {counted(len(results), 'check')} passed in {seconds:.0f} s")
    if as_json:
        summary = {"passed": passed == len(results), "seconds": seconds, "checks": list(map(asdict, results))}
        say_json({"version": 1, **machine, **summary, "skipped": dict.fromkeys(skipped, _NO_STREAMS)})
    return Status.of(failed=passed < len(results))
