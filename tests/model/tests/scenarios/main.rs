//! Runs each file in tests/scenarios as a test. The README there describes the format.

mod backends;
mod facts;
mod messages;
mod policies;
mod runner;
mod syntax;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
use namegate_model::{read, repository};

/// Scenarios that the runner must fail, each with a part of its message.
const MUST_FAIL: [(&str, &str); 12] = [
    ("apply standard\nask a.test", "expects nothing"),
    (
        "apply standard\nsleep 1s",
        "x:2: \"sleep\" is not a directive",
    ),
    (
        "apply standard\nask a.test => rcod=NOERROR",
        "did you mean \"rcode\"",
    ),
    (
        "apply standard\nask a.test ovr=tcp => rcode=NOERROR",
        "x:2: \"ovr\" has no meaning",
    ),
    ("apply standard\nask a.test =>", "nothing follows"),
    (
        "apply standard\nask a.test => rcode=REFUSED",
        "expected rcode=REFUSED, got rcode=NOERROR",
    ),
    (
        "apply standard\nask a.test => took=2s..",
        "expected took=2s.., got took=1ms",
    ),
    (
        "apply standard\nask a.test => rcode=NOERROR\n  answer a.test A 192.0.2.1",
        "the records",
    ),
    (
        "apply standard\nexpect sent name=a.test => over=tcp",
        "nothing matches",
    ),
    (
        "apply standard\nask a.test\nexpect sent => count=0",
        "expected count=0, got count=1",
    ),
    (
        "apply standard\non name=b.test => ignore\nask a.test => rcode=NOERROR",
        "x:2: no query",
    ),
    (
        "apply standard\n  oops = 1\nask a.test => rcode=REFUSED",
        "got outcome=rejected",
    ),
];

fn main() -> ExitCode {
    let mut trials = vec![Trial::test("the_runner_fails_what_is_wrong", || {
        for (text, part) in MUST_FAIL {
            let message = runner::run("x", text).expect_err(text);
            assert!(message.contains(part), "{part:?} is not in: {message}");
        }
        Ok(())
    })];
    let mut files: Vec<String> = std::fs::read_dir(repository("tests/scenarios"))
        .expect("the folder of scenarios is there")
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .filter(|file| file != "README.md")
        .collect();
    files.sort();
    for file in files {
        let name = format!("scenarios::{}", file.trim_end_matches(".txt"));
        let path = format!("tests/scenarios/{file}");
        trials.push(Trial::test(name, move || {
            Ok(runner::run(&path, &read(repository(&path)))?)
        }));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
