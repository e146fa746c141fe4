"""Renders a template to one HTML file that opens offline and loads nothing."""

import base64
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2
from markupsafe import Markup


def render(
    package: str,
    name: str,
    *,
    scripts: Sequence[str] = (),
    filters: Mapping[str, Callable[..., str]] | None = None,
    **values: Any,
) -> bytes:
    """Render NAME.html from the package's `templates` folder, with NAME.css and NAME.js inside.

    The template extends `base.html`. The page's Content-Security-Policy allows just that style and
    that script, so a template cannot use `style` attributes or event handlers. `scripts` names
    the files that go before NAME.js. The template gets `filters`, and `values` as its variables.
    """
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(each) for each in (package, __package__)])
    environment = jinja2.Environment(
        loader=loader,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    environment.filters.update(number="{:,}".format, percent="{:.1%}".format, **filters or {})

    def source(file: str) -> Markup:
        return Markup(loader.get_source(environment, file)[0])

    style = source("base.css") + source(f"{name}.css")
    script = Markup("\n").join(map(source, [*scripts, f"{name}.js"]))
    policy = (
        f"default-src 'none'; style-src {_policy_hash(style)}; script-src {_policy_hash(script)}; "
        "base-uri 'none'; form-action 'none'"
    )
    page = environment.get_template(f"{name}.html").render(
        values, style=style, script=script, policy=policy
    )
    # Data may hold a lone surrogate, which UTF-8 cannot.
    return page.encode(errors="replace")


def _policy_hash(text: str) -> str:
    """Return the hash by which a Content-Security-Policy allows an inline style or script."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
