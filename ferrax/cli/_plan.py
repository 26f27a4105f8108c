"""`ferrax plan`: the settings with which `ferrax finetune` would fit, from `config.json` alone."""

import argparse
import json
import math

from ferrax.cli import planning
from ferrax.cli._language import as_bad_input, labelled_lines
from ferrax.cli._output import BadInput, one_line
from ferrax.cli.planning import Job, Machine
from ferrax.models.pretrained import hub


def run(args: argparse.Namespace) -> int:
    say = labelled_lines(stderr=args.json)
    if args.host_memory and not args.gpu:
        raise BadInput("--host-memory describes the host of a --gpu. Name one.")
    with as_bad_input("a lower --max-length"):
        machine = Machine.named(args.gpu, args.host_memory) if args.gpu else Machine.at_hand()
        source = hub.locate(args.model)
        length = planning.max_length(args.max_length, source)
        rows = planning.rows_of_an_update(machine, length, args.batch_size)
        dtype = args.dtype or machine.dtype
        job = Job.of(args, source.revision, dtype, length, rows, machine.devices)
        allowed = planning.allowed(args, source, machine, job.most_at_a_time(machine), {})
        choice = planning.choose([(job, allowed)], machine, exact=True)
        model = job.abstract(choice.settings)
    say("model", one_line(f"{args.model} in {job.dtype}, with rows of {length:,} tokens"))
    job.describe(say, model)
    choice.describe(say, machine)
    if not choice.need.is_counted:
        say("note", one_line(f"XLA could not count it. {choice.need.failure}"))
    if args.json:
        result = {"model": source.source, "max_length": length, "dtype": job.dtype}
        limits = {"free_device_bytes": machine.memory, "free_host_bytes": machine.host}
        result |= {name: int(n) if math.isfinite(n) else None for name, n in limits.items()}
        print(json.dumps(result | job.parameter_counts(model) | choice.as_json(machine)))
    return 0
