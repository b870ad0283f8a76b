"""`regblock check`."""

import click

from regblock.cli.console import json_option, print_json
from regblock.diagnosis.accelerator import check_accelerator
from regblock.diagnosis.kernels import check_kernels
from regblock.runtime import nnpa
from regblock.runtime.device import choose_device, place_of, requested_target, usable_targets
from regblock.targets.registry import listing

FAULT = 1


def _check_machine(target: str, as_json: bool) -> bool:
    requested = requested_target(target)
    architecture, launcher, cpu = place_of(requested)
    results = []
    devices = [
        choose_device(str(each)) for each in ([requested] if requested else usable_targets(architecture, cpu)[::-1])
    ]
    if not requested and listing(devices[0].target).name == "z14" and not nnpa.ask(devices[0]).problem:
        devices.insert(0, choose_device("nnpa"))
    for device in devices:
        for result in (check_accelerator if nnpa.is_accelerated(device) else check_kernels)(device):
            results.append(result)
            if not as_json:
                verdict = f"FAILED: {result['problem']}" if result["problem"] else f"ok, error {result['error']:.1e}"
                click.echo(f"{result['target']}  {result['kernel']:30}{verdict}")
    failures = sum(result["problem"] is not None for result in results)
    if as_json:
        print_json({"passed": not failures, "emulated": launcher is not None, "kernels": results})
    else:
        click.echo(f"{len(results) - failures} of {len(results)} checks passed{' under emulation' * bool(launcher)}.")
    return not failures


@click.command("check")
@click.option("--target", default="native", help="Only this target. One of another architecture runs under QEMU.")
@json_option
def command(target: str, as_json: bool) -> None:
    """Test every kernel that this CPU can run against float64. Status 1 if any is wrong."""
    if not _check_machine(target, as_json):
        raise SystemExit(FAULT)
