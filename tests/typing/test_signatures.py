"""Every public call is documented and typed, and its blocking type agrees with it."""

import inspect
import re
import typing
from inspect import Parameter

import numpy as np
import pytest

import gpuio
from gpuio._api import blocking

USER_ARRAYS = {
    "Array.attrs",
    "Array.fetch",
    "Chunk.data",
    "Contents.metadata",
    "Context.empty",
    "Context.map",
    "Loading.ready",
}
"""The results that are the user's own kind of array, or a file's own values, and so may be Any."""

OPENED = gpuio.Handle, gpuio.Array, gpuio.Checkpoints, gpuio.BlockStore
PUBLIC = {name: getattr(gpuio, name) for name in gpuio.__all__ if not name.startswith("Blocking")}
CLASSES = {name: each for name, each in PUBLIC.items() if inspect.isclass(each)}


def members_of(cls):
    """Return a class's public methods, and the getters of its properties, if gpuio wrote them."""
    members = {}
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        function = getattr(member, "fget", None) or getattr(member, "func", member)
        is_ours = inspect.isfunction(function) and function.__module__.startswith("gpuio")
        if is_ours and not name.startswith("_"):
            members[name] = function
    return members


CALLS = {
    **{name: each for name, each in PUBLIC.items() if inspect.isfunction(each)},
    **{
        f"{class_name}.{name}": function
        for class_name, cls in CLASSES.items()
        for name, function in members_of(cls).items()
    },
    "Context.__init__": gpuio.Context.__init__,
}


def parameters_of(function):
    """Return a function's parameters by name, with the keys of `**keywords: Unpack[...]`."""
    hints, parameters = typing.get_type_hints(function), {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is Parameter.VAR_KEYWORD:
            for key, hint in typing.get_type_hints(*typing.get_args(hints[name])).items():
                parameters[key] = Parameter(key, Parameter.KEYWORD_ONLY, annotation=hint)
        elif name != "self":
            parameters[name] = parameter.replace(annotation=hints[name])
    return parameters


def result_of(function):
    return typing.get_type_hints(function)["return"]


def has_any(hint):
    is_dtype = typing.get_origin(hint) is np.dtype  # Its parameter is the user's own dtype.
    return hint is typing.Any or (not is_dtype and any(map(has_any, typing.get_args(hint))))


def test_every_public_class_and_call_has_a_docstring():
    assert len(CALLS) > 70
    assert [name for name, each in {**CLASSES, **CALLS}.items() if not each.__doc__] == []


def test_every_parameter_shows_in_the_signature_and_in_the_docstring():
    lacking = []
    for name, function in CALLS.items():
        described = " ".join(re.findall(r"^    ([\w, ]+):", inspect.getdoc(function) or "", re.M))
        for each in inspect.signature(function).parameters.values():
            is_described = each.name in ("self", *re.findall(r"\w+", described))
            if each.kind is Parameter.VAR_KEYWORD or not is_described:
                lacking.append(f"{name}({each.name})")
    assert lacking == []


def test_no_result_is_any_unless_it_is_the_user_s_own_array():
    results = {name: result_of(function) for name, function in CALLS.items()}
    for class_name, cls in CLASSES.items():
        for name, hint in inspect.get_annotations(cls).items():
            if not name.startswith("_"):
                results[f"{class_name}.{name}"] = hint
    assert {name for name, hint in results.items() if has_any(hint)} == USER_ARRAYS


def test_the_calls_hints_resolve_though_their_classes_are_imported_late():
    calls = gpuio.open, gpuio.Context.array, gpuio.Context.stream
    assert list(map(result_of, calls)) == [gpuio.Array, gpuio.Array, gpuio.Stream]
    assert result_of(gpuio.Context.__enter__) is typing.Self


@pytest.mark.parametrize("class_name", ["Context", "Handle", "Array", "Checkpoints", "BlockStore"])
def test_a_blocking_type_has_the_members_and_the_parameters_of_its_class(class_name):
    cls, protocol = getattr(gpuio, class_name), getattr(blocking, f"Blocking{class_name}")
    assert getattr(gpuio, protocol.__name__) is cls
    members = members_of(cls)
    members.pop("aclose", None)
    assert {name for name in dir(protocol) if not name.startswith("_")} == members.keys()

    for name, real in members.items():
        overloads = typing.get_overloads(stub_named(protocol, name))
        if name != "close" and inspect.isfunction(getattr(cls, name)):
            first = overloads[0] if overloads else getattr(protocol, name)
            assert f"See `{class_name}.{name}`." in first.__doc__
        for declared in overloads or [members_of(protocol)[name]]:
            expect_same_parameters(declared, real, has_own_wait=bool(overloads))
        if overloads:
            waited, request, either = map(result_of, overloads)
            assert request == result_of(real) and either == waited | request, name
            assert waited == awaited_type(request), name
        elif (result := result_of(real)) in OPENED:
            assert result_of(declared) is getattr(blocking, f"Blocking{result.__name__}"), name
        else:
            assert result_of(declared) == result, name


def test_the_keywords_of_a_new_context_are_those_of_its_constructor():
    real = {name: each.annotation for name, each in parameters_of(gpuio.Context.__init__).items()}
    assert {"blocking": bool, **typing.get_type_hints(blocking.ContextKeywords)} == real


def test_a_run_s_load_takes_the_keywords_of_a_load_of_one_file():
    of_run, plain = parameters_of(gpuio.Checkpoints.load), parameters_of(gpuio.Context.load)
    del of_run["step"], plain["source"], plain["variant"], plain["subfolder"]
    assert of_run == plain


def stub_named(protocol, name):
    """An overloaded method with no body is only a placeholder, so stand in for it by its name."""

    def stub(): ...

    stub.__module__, stub.__qualname__ = protocol.__module__, f"{protocol.__name__}.{name}"
    return stub


def awaited_type(request):
    """Return the T of a `Request[T]`, or of a subclass such as `Saving`."""
    return typing.get_args(request if typing.get_origin(request) else request.__orig_bases__[0])[0]


def expect_same_parameters(declared, real, has_own_wait):
    ours, theirs = parameters_of(declared), parameters_of(real)
    assert ours.keys() == theirs.keys(), f"blocking.py differs from {real.__qualname__}"
    if has_own_wait:
        del ours["wait"], theirs["wait"]
    for name, parameter in ours.items():
        if parameter.default is Parameter.empty and parameter.kind is Parameter.KEYWORD_ONLY:
            theirs[name] = theirs[name].replace(default=Parameter.empty)  # A TypedDict has none.
    # Signatures are equal if their positional parameters are in the same order.
    assert inspect.Signature(list(ours.values())) == inspect.Signature(list(theirs.values()))
