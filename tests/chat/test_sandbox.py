from concurrent.futures import ThreadPoolExecutor

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gateway.chat.template import BadTemplate, ChatTemplate, RenderTooSlow
from gateway.config.schema import Limits
from gateway.core.errors import InvalidRequest
from tests.chat.templates import looping, render, user

SMALL = Limits(max_prompt=10_000)
LONG_LOOP = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"


def when_asked(source, limits=SMALL):
    """Runs `source` only for the message "go", and so not while the template is being studied."""
    guarded = "{% if messages[0].content == 'go' %}" + source + "{% endif %}"
    return ChatTemplate(guarded + looping(), limits=limits)


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ messages[0].__class__.__name__ }}",
        "{{ messages[0].get.__self__.clear() }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ (messages | attr('__class__')).mro() }}",
        "{{ '{0.__class__.__name__}'.format(messages) }}",
        "{{ '{m.__class__.__name__}'.format_map({'m': messages}) }}",
        "{{ namespace().__class__.__name__ }}",
        "{{ namespace(__class__=1) }}",
        "{% for m in messages %}{{ loop._iterator.__class__.__name__ }}{% endfor %}",
        "{{ messages.append(1) }}",
        "{{ messages[0].update(role='system') }}",
        "{{ dict.clear(messages[0]) }}",
        "{% include 'other.jinja' %}",
        "{{ lipsum(10) }}",
    ],
)
def test_a_template_reaches_no_internals_or_files_and_changes_no_input(source):
    with pytest.raises(InvalidRequest, match="failed on this request"):
        render(when_asked(source), user("go"))


def test_a_private_name_cannot_be_set_in_a_namespace():
    with pytest.raises(BadTemplate, match="underscore"):
        ChatTemplate("{% set ns = namespace() %}{% set ns.__class__ = 1 %}")


# Each would print little, so only a check of the operation itself can refuse it.
@pytest.mark.parametrize(
    "expression",
    [
        "'a' * 10**6",
        "10**6 * [1]",
        "9 ** 99999",
        "'%1000000s' % 'a'",
        "'%*s' % (10**6, 'a')",
        "'%1000000s' | format('a')",
        "'{:1000000}'.format('a')",
        "'{:{}}'.format('a', 10**6)",
        "'a' | center(10**6)",
        "'a'.ljust(10**6)",
        "'1'.zfill(10**6)",
        "'\t'.expandtabs(10**6)",
        "'a\nb' | indent(10**6)",
        "('a' * 999).replace('a', 'b' * 999)",
        "('a' * 999) | replace('a', 'b' * 999)",
        "('a' * 999).translate({97: 'b' * 999})",
        "('a' * 999).join('b' * 999)",
        "range(999) | join('b' * 999)",
        "('a ' * 999) | wordwrap(1, wrapstring='b' * 999)",
        "[1] | tojson(indent=10**6)",
        "[1] | batch(10**6, 'a') | list",
        "[1] | slice(10**6) | list",
    ],
)
def test_an_operation_that_would_make_too_much_is_refused(expression):
    with pytest.raises(InvalidRequest, match=r"limits\.max_prompt"):
        render(when_asked("{{ (" + expression + ") is none }}"), user("go"))


@pytest.mark.parametrize(
    "source",
    [
        "{% for i in range(9999) %}ab{% endfor %}",
        "{% set unused %}{% for i in range(99999) %}ab{% endfor %}{% endset %}",
        "{% macro m() %}{% for i in range(99999) %}ab{% endfor %}{% endmacro %}{{ m() is none }}",
        "{% set n = namespace(v='a') %}"
        "{% for i in range(20) %}{% set n.v = n.v ~ n.v %}{% endfor %}",
        "{% set n = namespace(v=[1]) %}"
        "{% for i in range(20) %}{% set n.v = n.v + n.v %}{% endfor %}",
        "{% set n = namespace(v=[1]) %}"
        "{% for i in range(20) %}{% set n.v = [n.v, n.v] %}{% endfor %}",
        "{% macro m(v, n) %}{{ m(v + v, n - 1) if n }}{% endmacro %}{{ m('a', 20) }}",
    ],
)
def test_text_that_piles_up_is_refused(source):
    with pytest.raises(InvalidRequest, match=r"limits\.max_prompt"):
        render(when_asked(source), user("go"))


@pytest.mark.parametrize(
    "source",
    [
        LONG_LOOP,
        "{% for i in range(99999) %}{% for j in range(99999) if false %}{% endfor %}{% endfor %}",
        "{% macro m(n) %}{% if n %}{% set a = m(n - 1) %}{% set b = m(n - 1) %}{% endif %}"
        "{% endmacro %}{{ m(60) }}",
    ],
)
def test_a_render_without_end_is_stopped(source):
    with pytest.raises(InvalidRequest, match=r"limits\.render_time"):
        render(when_asked(source, Limits(render_time=0.05)), user("go"))


def test_a_template_that_never_ends_still_loads():
    chat = ChatTemplate(LONG_LOOP, limits=Limits(render_time=0.05))
    with pytest.raises(InvalidRequest, match=r"limits\.render_time"):
        render(chat)


def test_recursion_without_end_is_refused():
    with pytest.raises(InvalidRequest, match="recursed too deeply"):
        render(when_asked("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}"), user("go"))


def test_the_callers_own_deadline_is_no_fault_of_the_request():
    chat, fields = ChatTemplate(looping()), {"messages": [user("hi")]}
    with pytest.raises(RenderTooSlow):
        chat.render(fields, deadline_seconds=-1)
    assert chat.render(fields).text == "<|user|>hi<|end|><|assistant|>"


def test_every_render_has_its_own_budget_in_any_thread():
    source = (
        "{% macro m() %}{% for c in messages[0].content %}{{ c * 99 }}{% endfor %}{% endmacro %}"
    )
    chat = ChatTemplate(source + "{{ m() }}", limits=SMALL)
    with ThreadPoolExecutor(4) as threads:
        prompts = list(threads.map(lambda n: render(chat, user(str(n % 10) * 99)), range(200)))
    assert prompts == [str(n % 10) * 99 * 99 for n in range(200)]


def test_a_long_conversation_fits_when_it_is_gathered_turn_by_turn():
    source = (
        "{% set n = namespace(all=[], text='') %}{% for m in messages %}"
        "{% set n.all = n.all + [m] %}{% set n.text = n.text + m.content %}{% endfor %}{{ n.text }}"
    )
    chat = ChatTemplate(source, limits=Limits(max_prompt=200_000))
    assert render(chat, *[user("a" * 100)] * 1000) == "a" * 100_000


@pytest.mark.parametrize(
    "source",
    [
        "{{ 2 ** 5 * 3 % 7 }} {{ 'ab' * 2 }} {{ [1] * 2 }} {{ '%s-%03d' % ('a', 7) }}",
        "{{ '%(a)s' % {'a': 1} }} {{ '%s' | format('x') }} {{ '{}{b:>3}'.format(1, b=2) }}",
        "{{ '{a}'.format_map({'a': 1}) }} {{ 2.567 | round(1) }} {{ 2.5 | round(method='ceil') }}",
        "{{ messages | map(attribute='role') | join(',') }}{{ messages | join(attribute='role') }}",
        "{{ '-'.join(messages | map(attribute='role')) }} {{ 'aba'.replace('a', 'cc', 1) }}",
        "{{ 'aba' | replace('a', 'cc', count=1) }} {{ 121 | replace(1, 33) }}",
        "{{ 'aba' | replace(old='a', new='cc') }} {{ 'a' | center(width=3) }} {{ 'a' | center }}",
        "{{ 'a\nb' | indent(2, first=true) }} {{ 'a\nb' | indent(width='> ') }}",
        "{{ 'aa bb cc' | wordwrap(3, break_long_words=false) }} {{ 'a\tb'.expandtabs() }}",
        "{{ [1, 2, 3] | batch(2, 0) | list }} {{ [1, 2, 3] | slice(2) | list }}",
        "{{ [[1, 2], [3]] | map('join', '+') | list }} {{ missing | join }}",
        "{{ dict(a=1).items() | list }} {{ dict.fromkeys('ab') }} {{ {'items': 1}['items'] }}",
        "{% set a, b = 1, 2 %}{% with c = a + b %}{{ c }}{% endwith %}{{ messages[0].no }}",
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}",
        "{% for x in 'abc' if x != 'b' %}{{ loop.index }}{{ loop.cycle('+', '-') }}{% endfor %}",
        "{% for x in [] %}a{% else %}b{% endfor %}{% filter upper %}c{{ 'd' }}{% endfilter %}",
        "{% macro m(a, b=2) %}{{ a + b }}{{ caller() }}{% endmacro %}{% call m(1) %}c{% endcall %}",
        "{% set n = namespace(a=1.5) %}{% set n.b = (1, 2) %}{{ n.a }}{{ n.b }}{{ n.c }}",
    ],
)
def test_the_limits_change_no_result(source):
    messages = [user("a"), user("b")]
    expected = ImmutableSandboxedEnvironment().from_string(source).render(messages=messages)
    assert render(source, *messages) == expected
