"""The public surface of the code on the path, as one flat dictionary, so that an addition is only a new key."""

import inspect
import re
from unittest import mock

import typer.main
from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter

import swarm_node
from swarm_node.cli.main import main
from swarm_node.config.schema import RunConfig
from swarm_node.dashboard.files import Sample
from swarm_node.dashboard.prometheus import exposition
from tests.dashboard.samples import status

REQUIRED = "(required)"


def surface():
    return {
        **dict(commands()),
        **dict(functions()),
        **dict(metrics()),
        **dict(config_defaults(RunConfig().model_dump(mode="json"))),
        **dict(config_defaults(RunConfig(model={"lora": {}}).model.lora.model_dump(mode="json"), "model.lora.")),
        **types("config", RunConfig.model_json_schema()),
        **types("status", swarm_node.Status.model_json_schema()),
        **types("metrics.jsonl", Sample.model_json_schema()),
        **{f"summary {name}": True for name in swarm_node.Summary.__annotations__},
    }


def commands():
    with (
        mock.patch.object(typer.Typer, "__call__", autospec=True) as call,
        mock.patch("swarm_node.cli.main.guarded", lambda command: command()),
    ):
        main()
    root = typer.main.get_command(call.call_args.args[0])
    for name, command in {"swarm-node": root, **{f"swarm-node {n}": c for n, c in root.commands.items()}}.items():
        yield name, True
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        for position, argument in enumerate(arguments):
            yield f"{name} argument {position}", _default(argument)
        for option in command.params:
            for flag in option.opts if option not in arguments and not option.hidden else ():
                yield f"{name} {flag}", _default(option)
                yield f"{name} {flag} takes", "nothing" if option.is_flag else "many" if option.multiple else "one"
                if option.envvar:
                    yield f"{name} {flag} variable", option.envvar
                usage = option.get_help_record(typer.Context(command))[0]
                for choice in re.findall(r"\w+(?=\|)|(?<=\|)\w+", usage):
                    yield f"{name} {flag} choice {choice}", True


def _default(parameter):
    return REQUIRED if parameter.required else TypeAdapter(object).dump_python(parameter.default, mode="json")


def functions():
    for name in swarm_node.__all__:
        yield f"swarm_node.{name}", True
        if inspect.isfunction(function := getattr(swarm_node, name)):
            for argument in inspect.signature(function).parameters.values():
                default = REQUIRED if argument.default is argument.empty else repr(argument.default)
                yield f"swarm_node.{name} {argument.name}=", default


def metrics():
    gauges = dict.fromkeys(("validation_loss", "reconstruction_error", "least_expert_load", "most_expert_load"), 1)
    for family in text_string_to_metric_families(exposition(status(**gauges)).decode()):
        for sample in family.samples:
            yield f"metric {sample.name}", [family.type, *sorted(sample.labels)]


def config_defaults(values, prefix=""):
    for key, value in values.items():
        if isinstance(value, dict):
            yield from config_defaults(value, f"{prefix}{key}.")
        else:
            yield f"config {prefix}{key} default", value


def types(title, schema):
    """A key for each type, or each listed value, that a field may have."""

    def walk(path, node):
        if "$ref" in node:
            node = schema["$defs"][node["$ref"].rpartition("/")[2]]
        for option in node.get("anyOf", ()):
            yield from walk(path, option)
        if "enum" in node or "const" in node:
            yield from (f"{path} value {value}" for value in node.get("enum") or [node["const"]])
        elif "type" in node:
            yield f"{path} type {node['type']}"
        for name, field in node.get("properties", {}).items():
            yield from walk(f"{path}.{name}" if path else name, field)
        if isinstance(node.get("items"), dict):
            yield from walk(f"{path}[]", node["items"])

    return {f"{title} {fact.strip()}": True for fact in walk("", schema)}
