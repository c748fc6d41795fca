//! `namegate policy`. The tutorial covers its main path, in `manual`.

use std::process::Command;

use namegate_tests::*;

#[test]
fn the_c_example_builds_and_passes_its_cases() {
    let directory = tempfile::tempdir().unwrap();
    let example = repository("policies/example-c");
    let flags = [
        "--target=wasm32",
        "-O2",
        "-nostdlib",
        "-Wl,--no-entry",
        "-o",
        "core.wasm",
    ];
    run(Command::new("clang")
        .args(flags)
        .arg(example.join("policy.c"))
        .current_dir(&directory))
    .ok();
    let kit = |arguments: &[&str]| namegate(directory.path(), &[&["policy"], arguments].concat());
    assert_has(
        &kit(&["inspect", "core.wasm"]).exits(2).stderr,
        &["is a core module", "namegate policy build"],
    );
    kit(&["build", "core.wasm"]).ok();
    assert_has(
        &kit(&["test", example.to_str().unwrap(), "--module", "policy.wasm"]).ok(),
        &["2 passed"],
    );
    assert_has(
        &kit(&["run", "a.test", "--reply", "a.test A 192.0.2.1"])
            .exits(2)
            .stderr,
        &["no response hook"],
    );
    assert_has(
        &kit(&["run", "a.test", "--settings", "{ a = 1 }"])
            .exits(2)
            .stderr,
        &["it takes no settings"],
    );
}

#[test]
fn a_module_that_does_not_fit_is_told_what_to_do() {
    let directory = tempfile::tempdir().unwrap();
    for (text, parts) in [
        (
            r#"(component (import "wasi:cli/exit@0.2.0" (instance)))"#,
            ["has no WASI", "namegate policy build"],
        ),
        (
            r#"(component (import "namegate:policy/host@2.0.0" (instance)))"#,
            ["contract version 2.0.0", "upgrade namegate"],
        ),
        (
            "(component)",
            ["does not fit the policy contract", "export_policy!"],
        ),
    ] {
        std::fs::write(
            directory.path().join("policy.wasm"),
            wat::parse_str(text).unwrap(),
        )
        .unwrap();
        assert_has(
            &namegate(directory.path(), &["policy", "run", "a.test"])
                .exits(2)
                .stderr,
            &parts,
        );
    }
}

#[test]
fn instructions_that_call_into_the_runtime_cost_fuel_to_match() {
    let directory = tempfile::tempdir().unwrap();
    for (instruction, exit) in [
        ("i32.const 0", 0),
        ("ref.func $room", 1),
        ("memory.grow (i32.const 0)", 1),
    ] {
        let module = format!(
            r#"(module (memory (export "memory") 1)
                (func $room (export "cabi_realloc") (param i32 i32 i32 i32) (result i32) (i32.const 64))
                (func (export "namegate:policy/query-hook@1.0.0#configure") (param i32 i32) (result i32) (i32.const 0))
                (func (export "namegate:policy/query-hook@1.0.0#on-query") (param i32 i32 i32 i32 i32 i32) (result i32)
                    (local.set 0 (i32.const 20000))
                    (loop (drop ({instruction})) (br_if 0 (local.tee 0 (i32.sub (local.get 0) (i32.const 1)))))
                    (i32.const 0)))"#
        );
        std::fs::write(
            directory.path().join("core.wasm"),
            wat::parse_str(module).unwrap(),
        )
        .unwrap();
        namegate(directory.path(), &["policy", "build", "core.wasm"]).ok();
        assert_has(
            &namegate(directory.path(), &["policy", "run", "a.test"])
                .exits(exit)
                .stdout,
            &[["pass", "ran out"][exit as usize]],
        );
    }
}

#[test]
fn a_panic_shows_its_line_and_a_failed_case_its_own() {
    let directory = tempfile::tempdir().unwrap();
    let module = provided("NAMEGATE_MISBEHAVING");
    let kit = |arguments: &[&str]| {
        namegate(
            directory.path(),
            &[&["policy"], arguments, &["--module", &module]].concat(),
        )
    };
    let line = read(repository("policies/misbehaving/src/lib.rs"))
        .lines()
        .position(|line| line.contains("panic!"))
        .unwrap()
        + 1;
    assert_has(
        &kit(&["run", "panic.test"]).exits(1).stdout,
        &[
            &format!("src/lib.rs:{line}: asked to, for panic.test"),
            "fuel",
        ],
    );

    let cases = "[[case]]\nquery = 'a.test'\nexpect = 'pass'\n\
        [[case]]\nquery = 'a.test'\nexpect = 'drop'\n";
    std::fs::write(directory.path().join("cases.toml"), cases).unwrap();
    assert_has(
        &kit(&["test"]).exits(1).stdout,
        &[
            "cases.toml:5: a.test: expected drop, got pass",
            "1 passed, 1 failed",
        ],
    );
}

#[test]
fn the_kit_shows_a_policy_s_questions_and_takes_their_replies() {
    let directory = tempfile::tempdir().unwrap();
    let cases = "module = 'builtin:rewrite'\nsettings.rules = [{ from = 'old', to = 'new' }]\n\
        [[case]]\nquery = 'a.old'\nexpect = 'ask a.new AAAA'\n\
        [[case]]\nquery = 'a.old'\nexpect = 'ask'\nfollow_ups = [{ query = 'b.new' }]\n";
    std::fs::write(directory.path().join("cases.toml"), cases).unwrap();
    let kit = |arguments: &[&str]| namegate(directory.path(), &[&["policy"], arguments].concat());
    assert_has(
        &kit(&["run", "a.old"]).ok(),
        &["ask a.new A", "--follow-up 'a.new A = RECORD'"],
    );
    let replied = |reply| kit(&["run", "a.old", "--follow-up", reply]);
    assert_has(
        &replied("a.new A = a.new 30 A 192.0.2.1").ok(),
        &["answer NOERROR", "a.old 30 A 192.0.2.1"],
    );
    assert_has(
        &replied("a.new A pool default = NXDOMAIN").ok(),
        &["answer NXDOMAIN"],
    );
    assert_has(
        &replied("a.new A pool other = NXDOMAIN").ok(),
        &["a.new A pool other was not sent"],
    );
    assert_has(&replied("a.new A").exits(2).stderr, &["NAME TYPE = RECORD"]);
    assert_has(
        &kit(&["test"]).exits(1).stdout,
        &[
            "expected ask a.new AAAA, got ask a.new A",
            "the follow-up b.new A, which was not sent",
        ],
    );
    assert_has(
        &kit(&["inspect", "builtin:rewrite"]).ok(),
        &["1.1.0", "may ask"],
    );
    assert_has(
        &kit(&["inspect", "builtin:rebind-guard"]).ok(),
        &["alias", "never asks"],
    );
}

#[test]
fn a_missing_module_or_pool_is_explained_in_the_kit_s_terms() {
    let directory = tempfile::tempdir().unwrap();
    let run = |arguments: &[&str]| {
        let command = [&["policy", "run", "a.test"], arguments].concat();
        namegate(directory.path(), &command).exits(2).stderr
    };
    assert_has(&run(&[]), &["cannot be read", "namegate policy build"]);
    assert_has(
        &run(&["-m", "builtin:router", "-s", "{ rules = [{ pool = 'b' }] }"]),
        &["builtin:router: it names pool \"b\"", "--pool"],
    );
}
