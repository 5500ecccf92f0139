//! Each way to overflow the stack, fill the memory or run for long ends in an error that names the limit.

use crate::render;
use std::thread;

/// On a stack as small as a C host's thread may have.
fn assert_refused(source: &str, limit: &str) {
    let found = thread::scope(|scope| {
        let small = thread::Builder::new().stack_size(128 << 10);
        small.spawn_scoped(scope, || render(source).map(|rendered| rendered.text.len())).unwrap().join().unwrap()
    });
    assert!(found.as_ref().is_err_and(|error| error.contains(limit)), "{source:.200}: {found:?}");
}

/// Sets `n.a` to `first`, then `count` times to `next`, and prints `last`.
fn repeated(first: &str, count: usize, next: &str, last: &str) -> String {
    format!(
        "{{% set n = namespace(a={first}) %}}{{% for _ in range({count}) %}}{{% set n.a = {next} %}}{{% endfor %}}\
         {{{{ {last} }}}}"
    )
}

#[test]
fn long_or_deep_syntax_is_refused() {
    for link in ["+1", "~1", " and 1", "|abs", ".a", "[0]", "()", " is odd()"] {
        assert_refused(&format!("{{{{ 1{} }}}}", link.repeat(30_000)), "in a row than the limit of 1000");
    }
    for shape in ["(_)", "[_]", "{1:_}", "-_", "not _", "a(_)", "a[_]", "1 if 1 else _", "1 if (_)", "_ if 1"] {
        let (opening, closing) = shape.split_once('_').unwrap();
        let source = format!("{{{{ {}1{} }}}}", opening.repeat(30_000), closing.repeat(30_000));
        assert_refused(&source, "nests deeper than the limit of 100 ");
    }
    for opening in ["{% if 1 %}", "{% for a in b %}", "{% macro a() %}", "{% set a %}", "{% call a() %}"] {
        assert_refused(&opening.repeat(30_000), "nests deeper than the limit of 100 ");
    }
    assert_refused(
        &format!("{{% set {}a{} = 1 %}}", "(".repeat(30_000), ")".repeat(30_000)),
        "nests deeper than the limit of 100 ",
    );
    assert_refused(&" ".repeat((1 << 20) + 1), "the limit is 1048576");
}

#[test]
fn what_is_long_but_flat_runs() {
    let branches = format!("{{% if 0 %}}{}{{% else %}}a{{% endif %}}", "{% elif 0 %}".repeat(30_000));
    assert_eq!(render(&branches).unwrap().text, "a");
    assert_eq!(render(&format!("{{{{ 1{} }}}}", "+1".repeat(1000))).unwrap().text, "1001");
    // Nothing walks along this chain, not even to free it.
    assert_eq!(render(&repeated("0", 50_000, "namespace(a=n.a)", "1")).unwrap().text, "1");
}

#[test]
fn endless_recursion_is_refused() {
    for source in [
        "{% set n = namespace() %}{% set n.a = n %}{{ n }}",
        "{% set n = namespace() %}{% set n.a = [{1: n}] %}{{ '%r' % n }}",
        "{% set n = namespace() %}{% set n.a = n %}{{ {n: 1} | string }}",
        "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
        "{% macro m(a=m()) %}{% endmacro %}{{ m() }}",
        "{% macro m() %}{% call m() %}{% endcall %}{{ caller }}{% endmacro %}{{ m() }}",
        "{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}",
        "{{ ('{0:' * 2000 + '}' * 2000).format(1) }}",
        &repeated("0", 5000, "namespace(a=n.a)", "n"),
    ] {
        assert_refused(source, "recurses deeper than the limit of 1000 ");
    }
    for next in ["[n.a]", "(n.a,)", "{1: n.a}", "[n.a].count", "cycler(n.a)", "[n.a] | select"] {
        assert_refused(&repeated("0", 100_000, next, "1"), "nests deeper than the limit of 200 ");
    }
}

#[test]
fn values_that_grow_are_refused() {
    for next in ["n.a + n.a", "n.a ~ n.a", "n.a.replace('', n.a)", "n.a.join(n.a)"] {
        assert_refused(&repeated("'ab'", 60, next, "1"), "grows beyond the limit");
    }
    assert_refused(&repeated("[1]", 60, "n.a + n.a", "n.a"), "more memory than the limit");
    assert_refused(&repeated("2", 60, "n.a * n.a", "1"), "the limit of 128 bits");
    let long = "('a' * 1000)";
    for last in ["n.a", "n.a | tojson", "{n.a: 1}"] {
        assert_refused(&repeated(long, 60, "(n.a, n.a)", last), "limit");
    }
    for expression in [
        "LONG * 10 ** 12",
        "[1] * 10 ** 12",
        "'a'.center(10 ** 12, 'é')",
        "'%999999999999s' % 1",
        "'{:.999999999f}'.format(1)",
        "[1] | tojson(indent=10 ** 12)",
        "[1] | batch(10 ** 12, 0)",
        "[1] | slice(10 ** 12)",
        "range(10 ** 12)",
        "'a' | map(*['map'] * 2000)",
        "'\\t'.expandtabs(10 ** 12)",
        "([LONG * 1000] * 1000) | map('trim') | map('format') | list",
    ] {
        assert_refused(&format!("{{{{ {} }}}}", expression.replace("LONG", long)), "limit");
    }
}

#[test]
fn long_work_is_refused() {
    let each = "{% set text, list = 'a' * 1000 * 1000, range(100000) | list %}{% for _ in list %}";
    for work in ["'b' in text", "text | length", "text.split()", "text ~ 1", "-1 in list", "list | max"] {
        assert_refused(&format!("{each}{{% set _ = {work} %}}{{% endfor %}}"), "more steps than the limit");
    }
    assert_refused(&format!("{each}{{% for _ in list %}}{{% endfor %}}{{% endfor %}}"), "more steps than the limit");
    assert_refused(&repeated("1", 60, "[n.a, n.a]", "n.a == n.a"), "more steps than the limit");
}
