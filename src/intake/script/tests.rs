use super::*;
use crate::testing::{ms, mutate, seeds};

fn show(draft: &Draft) -> String {
    let headers =
        draft.headers.iter().map(|(name, value)| format!("{}={} ", name.escape_ascii(), value.escape_ascii()));
    headers.collect::<String>() + &*String::from_utf8_lossy(&draft.body)
}

/// The events that come out, or the reason for the reject.
fn outcome(script: &Script, body: &[u8]) -> String {
    let mut draft = Draft::default();
    draft.headers = vec![(b"z".into(), b"\xff".into()), (b"a".into(), b"1".into())];
    draft.body = body.into();
    match script.run(&mut draft, ms("2024-03-05T07:08:09Z")) {
        Ok(Decision { is_dropped, emitted }) => {
            (!is_dropped).then_some(&draft).into_iter().chain(&emitted).map(show).collect::<Vec<_>>().join(" | ")
        }
        Err(failure) => failure.to_string(),
    }
}

fn compiled(text: &str) -> Script {
    Script::compile("s", text, Zone::parse("GMT+8").unwrap()).unwrap()
}

fn run(text: &str, body: &[u8]) -> String {
    with_deep_stack(|| outcome(&compiled(text), body))
}

#[test]
fn a_script_changes_drops_rejects_and_emits() {
    for (text, expected) in [
        ("", r"z=\xff a=1 x"),
        ("body += headers.a; headers.a = (); headers.n = 2; headers.f = true", r"z=\xff f=true n=2 x1"),
        ("let body = `y`; headers = #{}", "y"),
        ("[1].for_each(|| headers.z = body)", "z=x a=1 x"),
        ("drop(); body = 1", ""),
        ("emit(`1`, #{}); drop(); emit(`2`.to_blob(), #{k: 1.5})", "1 | k=1.5 2"),
        ("headers.clear(); emit(`1`, headers); return; emit(`2`, headers)", "x | 1"),
        ("emit(`1`, #{});\ntry { reject(`no good`) } catch { }", "script s:2: no good"),
        ("fn f() {\n throw `bad` }\nf()", "script s:2: bad"),
        ("body = #{}", "script s: the body is of type map. Make it a string, as with to_json"),
        ("headers.a = [1]", r#"script s: header "a" is of type array. Make it a string"#),
        ("\nsha1(1)", "script s:2: Function not found: sha1 (i64)"),
    ] {
        assert_eq!(run(text, b"x"), expected, "{text}");
    }
    assert_eq!(run("headers = #{t: type_of(body)}; body = to_base64(body)", b"\xff"), "t=blob /w==");
}

#[test]
fn each_function_gives_the_known_answer() {
    for (call, expected) in [
        ("md5(body)", "900150983cd24fb0d6963f7d28e17f72"),
        ("sha1(body)", "a9993e364706816aba3e25717850c26c9cd0d89d"),
        ("body.to_blob().sha256()", "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"),
        ("crc32(body)", "891568578"),
        ("body.to_base64().from_base64().as_string()", "abc"),
        (r"body.matches(`^\p{Lower}+$`)", "true"),
        ("body.captures(`(x)?(b)`).to_json()", r#"["b",null,"b"]"#),
        ("body.captures(`x`).len", "0"),
        ("body.replace_all(`(?<n>b)`, \"[${n}]\")", "a[b]c"),
        ("body.split('b').to_json()", r#"["a","c"]"#),
        ("{ body.replace(\"b\", \"-\"); body }", "a-c"),
        ("now()", "1709622489000"),
        ("` abc `.trim().replace('b', 'x')", "axc"),
        ("{ body.pad(5, ``); body.pad(6, `xy`); body }", "abcxyx"),
        ("body.split_rev(`b`, 2).to_json()", r#"["c","a"]"#),
        ("parse_json(`1.2345678901234567E7`) > 1", "true"),
        ("parse_json(`18446744073709551615`) == ()", "false"),
        ("parse_time(1709622489.5)", "1709622489500"),
        ("parse_time(`2024-03-05 15:08:09`)", "1709622489000"),
        ("parse_time(`2024-03-05 15:08:09.0`)", "1709622489000"),
        ("parse_time(`2024-03-05 15:08:09.0`, `yyyy-MM-dd HH:mm:ss`)", "1709622489000"),
        ("parse_time(`05.03.2024`, `dd.MM.yyyy`, `UTC`)", "1709596800000"),
        ("now().format_time(`yyyy-MM-dd HH`)", "2024-03-05 15"),
        ("is_json(`{\"a\":1`)", "false"),
        ("parse_json(`[12345678901234567890]`)[0]", "12345678901234567890"),
    ] {
        assert_eq!(
            run(&format!("let answer = {call}; body = `${{answer}}`; headers = #{{}}"), b"abc"),
            expected,
            "{call}"
        );
    }
}

fn nested(levels: usize) -> String {
    "[".repeat(levels) + &*"]".repeat(levels)
}

#[test]
fn valid_json_is_json_or_rejects_its_event() {
    let large = format!("[{}1]", "1,".repeat(2_000_000));
    for body in [large, nested(65)] {
        assert_eq!(run("body = `${is_json(body)}`; headers = #{}", body.as_bytes()), "true", "{body:.20}");
    }
}

#[test]
fn no_script_can_turn_a_limit_into_an_answer() {
    for text in [
        "if !is_json(body) { drop() }",
        "try { parse_json(body) } catch { drop() }",
        "try { [1].map(|x| parse_json(body)) } catch { drop() }",
        "[2, 1].sort(|a, b| { parse_json(body); 0 }); drop()",
    ] {
        let said = run(text, nested(5000).as_bytes());
        assert!(said.contains("nests more than 200 deep"), "{text}: {said:.200}");
    }
}

#[test]
fn no_closure_swallows_an_error_or_a_limit() {
    let deep = "fn deep(n) { if n == 0 { 0 } else { deep(n - 1) + 1 } }";
    for (text, expected) in [
        ("try { [100].map(|x| deep(x)) } catch { drop() }", "nest more than 64"),
        ("[2, 1].sort(|a, b| deep(100))", "nest more than 64"),
        ("[2, 1].sort(|a, b| { loop {} })", "it takes more than"),
        ("[2, 1].sort(|a, b| { throw `bad` })", "bad"),
        ("[2, 1].dedup(|a, b| { throw `bad` })", "bad"),
    ] {
        let said = run(&format!("{deep} {text}"), b"x");
        assert!(said.starts_with("script s") && said.contains(expected), "{text}: {said}");
    }
    let sorts = "let a = [1, 3, 3, 2]; a.sort(|x, y| y - x); a.dedup(|x, y| x == y); body = to_json(a); headers = #{}";
    assert_eq!(run(sorts, b"x"), "[3,2,1]");
}

#[test]
fn many_pushes_fit_in_the_time_of_one_event() {
    let text = "let a = []; for i in 0..50000 { a.push(`item`) } body = `${a.len}`; headers = #{}";
    assert_eq!(run(text, b"x"), "50000");
}

#[test]
fn an_unknown_function_does_not_compile() {
    for (text, expected) in [
        ("\nif body == `` { nothing(1) }", "there is no function nothing"),
        ("\nbody = body.toUpperCase()", "Did you mean to_upper?"),
        ("\nparse_jsn(body)", "Did you mean parse_json?"),
    ] {
        let error = Script::compile("s", text, Zone::UTC).unwrap_err();
        assert!(error.line == Some(2) && error.to_string().contains(expected), "{text}: {error}");
    }
    assert_eq!(run("let m = #{own: || `y`}; body = m.own(); headers = #{}", b"x"), "y");
}

#[test]
fn json_loses_no_digit_and_no_body_causes_a_panic() {
    let script = compiled("body = to_json(parse_json(body)); headers = #{}");
    let sample = r#"{"a":[1,-0.25,null,true,{}],"id":18446744073709551615,"p":12345678901234567.89,"q":1e-999,"r":0.30000000000000004,"s":"é\n\""}"#;
    assert_eq!(outcome(&script, format!("\u{feff} {sample}\r").as_bytes()), sample);
    assert_eq!(run("body = to_json(parse_json(body)); headers = #{}", nested(100).as_bytes()), nested(100));
    assert!(run("parse_json(body)", nested(201).as_bytes()).contains("nests more than 200 deep"));
    assert!(run("if parse_json(body) > 1 { drop() }", b"1e999").contains("too long to compare"));
    for mut random in seeds(2000) {
        let said = outcome(&script, &mutate(&mut random, sample.as_bytes()));
        assert!(
            said.contains("not valid JSON") || serde_json::from_str::<serde::de::IgnoredAny>(&said).is_ok(),
            "{said}"
        );
    }
}

#[test]
fn each_limit_rejects_the_event() {
    let long = "let s = \",\"; for i in 0..22 { s += s }";
    for (text, expected) in [
        ("loop { try { 1 + body.len } catch {} }".to_owned(), "it takes more than 1"),
        ("fn f() { f() } f()".to_owned(), "nest more than 64"),
        ("loop { body += body }".to_owned(), "MiB of memory"),
        ("blob(1 << 40)".to_owned(), "bytes or items"),
        ("[].pad(1 << 40, 0)".to_owned(), "MiB of memory"),
        (format!("{long} s.replace(\",\", s)"), "bytes or items"),
        (format!("{long} s.replace_all(`,`, `,,,,`)"), "bytes or items"),
        (format!("{long} s.split(\",\")"), "MiB of memory"),
        (format!("{long} loop {{ emit(s, #{{}}) }}"), "MiB of memory"),
        (format!("{long} loop {{ sha1(s) }}"), "processor time"),
        (format!("{long} s.split_rev(``)"), "MiB of memory"),
        ("loop { emit(body, #{}) }".to_owned(), "more than 10000 events"),
        ("for n in 0..1001 { headers[`h${n}`] = n }".to_owned(), "the limit is 1000"),
        ("let a = []; loop { a = [take(a)] }".to_owned(), "it takes more than"),
        ("let f = Fn(`f`); loop { f = Fn(`f`).curry(take(f)) }".to_owned(), "it takes more than"),
        ("sleep(1000)".to_owned(), "cannot sleep"),
    ] {
        let said = run(&text, b"x");
        assert!(said.starts_with("script s") && said.contains(expected), "{text}: {said:.200}");
    }
}

#[test]
fn a_closure_that_captures_its_own_variable_is_freed() {
    let cycle = "let m = #{body: body}; m.f = || m.body;";
    let body = [b'x'; 100_000];
    for text in [cycle.to_owned(), format!("if body != `` {{ {cycle} }}"), format!("fn f(body) {{ {cycle} }} f(body);")]
    {
        let script = compiled(&format!("{text} body = ``"));
        let before = crate::base::memory::balance();
        for _ in 0..10 {
            drop(outcome(&script, &body));
        }
        assert!(crate::base::memory::balance() - before < 100_000, "{text}");
    }
}

#[test]
fn what_would_reach_further_does_not_compile() {
    for text in ["\nimport \"a\" as a;", "\neval(body)", "\nbody = bodi;", "\nif {"] {
        assert_eq!(Script::compile("s", text, Zone::UTC).unwrap_err().line, Some(2), "{text}");
    }
}
