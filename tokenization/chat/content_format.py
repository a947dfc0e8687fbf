"""Judges, as the engines do, whether a template wants a message's content as a list of parts."""

from jinja2 import nodes


def sglang_wants_parts(source: str, tree: nodes.Template) -> bool:
    """True if the template speaks of media, or loops over the content of a message with a usual name."""
    return any(word in source for word in ("image", "audio", "video", "vision")) or any(
        _path(loop.iter) in ("message.content", "msg.content", "m.content")
        for loop in tree.find_all(nodes.For)
    )


def wants_parts(tree: nodes.Template, *, sees_namespaces: bool = True) -> bool:
    """True if the template loops over a message's content, directly or through a macro's argument.

    That is vLLM's rule. Version 0.32 loses the messages in a namespace, and gives up if they are set in one.
    """
    lists = _names_for_messages(tree, sees_namespaces)
    if not sees_namespaces and any("." in str(name) for name in lists):
        return False
    loops = list(tree.find_all(nodes.For))
    contents = {
        f"{loop.target.name}.content"
        for loop in loops
        if isinstance(loop.target, nodes.Name) and _path(loop.iter) in lists
    }
    names_in_scope = {id(loop): {"content"} for loop in loops}
    for macro in tree.find_all(nodes.Macro):
        parameters = _parameters_given(tree, macro, contents)
        names_in_scope.update((id(loop), parameters) for loop in macro.find_all(nodes.For))
    return any(
        _path(loop.iter) in contents
        or (isinstance(loop.iter, nodes.Name) and loop.iter.name in names_in_scope[id(loop)])
        for loop in loops
    )


def _path(node: nodes.Node | None) -> str | None:
    """Name what an expression reads: `message['content'][1:] | list` is "message.content".

    Filters, tests and slices are seen through.
    """
    match node:
        case nodes.Name(name=name):
            return name
        case nodes.NSRef(name=name, attr=attr):
            return f"{name}.{attr}"
        case nodes.Getattr(node=owner, attr=attr) | nodes.Getitem(node=owner, arg=nodes.Const(value=attr)):
            return f"{_path(owner)}.{attr}"
        case nodes.Filter(node=inner) | nodes.Test(node=inner) | nodes.Getitem(node=inner, arg=nodes.Slice()):
            return _path(inner)
    return None


def _names_for_messages(tree: nodes.Template, sees_namespaces: bool) -> set[str | None]:
    assignments = []
    for assignment in tree.find_all(nodes.Assign):
        target, value = _path(assignment.target), assignment.node
        assignments.append((target, _path(value)))
        if sees_namespaces and isinstance(value, nodes.Call) and _path(value.node) == "namespace":
            assignments += [(f"{target}.{field.key}", _path(field.value)) for field in value.kwargs]
    names: set[str | None] = {"messages"}
    while more := {target for target, value in assignments if target and value in names} - names:
        names |= more
    return names


def _parameters_given(tree: nodes.Template, macro: nodes.Macro, values: set[str]) -> set[str]:
    """The macro's parameters to which some call passes one of `values`."""
    parameters = set()
    for call in tree.find_all(nodes.Call):
        if _path(call.node) == macro.name:
            passed = [
                (parameter.name, value) for parameter, value in zip(macro.args, call.args, strict=False)
            ]
            passed += [(keyword.key, keyword.value) for keyword in call.kwargs]
            parameters |= {name for name, value in passed if _path(value) in values}
    return parameters
