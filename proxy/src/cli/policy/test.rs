//! `namegate policy test`: runs a file of cases.

use std::path::Path;

use namegate_core::diagnostic::printable;
use namegate_core::wire::Record;
use namegate_sandbox::{HookKind, Step};
use serde::Serialize;
use serde_json::json;

use super::cases::{Case, Cases, DEFAULT_FILE};
use super::harness::{Fixture, Harness, Trace};
use super::loader::Loader;
use crate::cli::Outcome;
use crate::cli::output::{self, Exit, Failure, Output};
use crate::explain::{WrittenRecord, section_name, to_answer};

/// What a case expects of a hook that must not be shown its reply.
const NOT_CALLED: &str = "not called";

#[derive(Serialize)]
struct CaseResult<'a> {
    name: &'a str,
    line: u32,
    failure: Option<String>,
}

pub fn test(path: &Path, module: Option<String>, loader: &Loader, output: Output) -> Outcome {
    let path = if path.is_dir() {
        path.join(DEFAULT_FILE)
    } else {
        path.into()
    };
    let Cases { fixture, cases } = Cases::read(&path)?;
    if cases.is_empty() {
        return Err(Failure::bad_input(
            format!("{} has no cases", path.display()),
            "add a [[case]] with `query` and `expect`",
        ));
    }
    if module.is_none()
        && let Some(why) = fixture.staleness()
    {
        let fix = "run `namegate policy build`, or give --module to test it as it is";
        return Err(Failure::bad_input(why, fix));
    }
    let module = match module {
        Some(module) if module.starts_with("builtin:") => module,
        // A module on the command line is relative to here, not to the file.
        Some(module) => std::path::absolute(module)?.display().to_string(),
        None => fixture.module.clone(),
    };
    let mut modules = loader.module_cache()?;
    let mut load = |fixture: &Fixture| {
        let fixture = Fixture {
            module: module.clone(),
            ..fixture.clone()
        };
        Harness::new(&mut modules, &fixture)
    };
    let mut shared = load(&fixture)?;
    output::print_warnings(shared.warnings());
    let mut results = Vec::new();
    for case in &cases {
        let failure = match &case.fixture {
            Some(own) => run(case, &mut load(own)?)?,
            None => run(case, &mut shared)?,
        };
        results.push(CaseResult {
            name: &case.title,
            line: case.line,
            failure,
        });
    }

    let failed = results.iter().filter(|it| it.failure.is_some()).count();
    let passed = results.len() - failed;
    let summary = json!({ "passed": passed, "failed": failed, "cases": results });
    output.show(&summary, || {
        let mut lines = Vec::new();
        for CaseResult {
            name,
            line,
            failure,
        } in &results
        {
            lines.push(printable(&match failure {
                None => format!("ok    {name}"),
                Some(why) => format!("FAIL  {}:{line}: {name}: {why}", path.display()),
            }));
        }
        lines.push(format!("{passed} passed, {failed} failed"));
        lines
    });
    Ok(if failed == 0 {
        Exit::Done
    } else {
        Exit::Failed
    })
}

/// Says why the case fails, if it does. Before the last repeat, only a hook that fails counts.
fn run(case: &Case, harness: &mut Harness) -> Result<Option<String>, Failure> {
    let mut question = harness.question(case.name.clone(), case.qtype, case.client, case.transport);
    question.message.clone_from(&case.message);
    harness.set_time(case.time);
    for number in 1..case.repeat {
        let trace = harness.ask(&question, &case.replies)?;
        if let Err(why) = check_failures(case, &trace) {
            return Ok(Some(format!("in repeat {number}, {why}")));
        }
    }
    Ok(check(case, &harness.ask(&question, &case.replies)?).err())
}

/// Fails with the first thing that is not as the case expects.
fn check(case: &Case, trace: &Trace) -> Result<(), String> {
    let expected = &case.expect;
    check_hook(trace, HookKind::Query, expected)
        .map_err(|actual| format!("expected {expected}, got {actual}"))?;
    if let Some(expected) = &case.expect_reply {
        check_hook(trace, HookKind::Response, expected)
            .map_err(|actual| format!("expected {expected} for the reply, got {actual}"))?;
    }
    if let Some(expected) = &case.expect_joined {
        check_hook(trace, HookKind::Alias, expected)
            .map_err(|actual| format!("expected {expected} for the joined reply, got {actual}"))?;
    }
    check_failures(case, trace)?;
    if let Some(question) = trace.unused.first() {
        return Err(format!(
            "expected the follow-up {question}, which was not sent"
        ));
    }
    if let Some(expected) = &case.records {
        check_records(expected, trace.own_calls().last())?;
    }
    if let Some(wanted) = &case.log {
        let steps = &trace.explanation.policies;
        let logs: Vec<&String> = steps.iter().flat_map(|step| &step.logs).collect();
        if !logs.iter().any(|line| line.contains(wanted)) {
            return Err(format!("expected a log with {wanted:?}, got {logs:?}"));
        }
    }
    Ok(())
}

/// Fails if a hook did, and the case does not expect that.
fn check_failures(case: &Case, trace: &Trace) -> Result<(), String> {
    let expectations = [
        (HookKind::Query, Some(&case.expect)),
        (HookKind::Response, case.expect_reply.as_ref()),
        (HookKind::Alias, case.expect_joined.as_ref()),
    ];
    for step in trace.explanation.policies.iter().filter(|it| it.has_failed) {
        let failure = describe(step);
        let is_expected = expectations.iter().any(|(hook, expected)| {
            let is_about_it = *hook == step.hook || step.follow_up.is_some();
            is_about_it && expected.is_some_and(|expected| fits(expected, &failure))
        });
        if !is_expected {
            return Err(format!("the {} hook ended in {failure}", step.hook));
        }
    }
    Ok(())
}

/// Sections count only if the case names one.
fn check_records(expected: &[WrittenRecord], step: Option<&Step>) -> Result<(), String> {
    let has_sections = expected.iter().any(|it| it.section.is_some());
    let show = |record: &Record| {
        if has_sections {
            format!("{}: {record}", section_name(record.section))
        } else {
            record.to_string()
        }
    };
    let expected_records = to_answer(None, expected.to_vec()).records;
    let given_records: &[Record] = match step {
        Some(step) => &step.given_records,
        None => &[],
    };
    let expected: Vec<String> = expected_records.iter().map(show).collect();
    let given: Vec<String> = given_records.iter().map(show).collect();
    if expected != given {
        return Err(format!("expected the records {expected:?}, got {given:?}"));
    }
    // Different data can print alike, as `TXT ab` and `TXT a b` do.
    for (expected, given) in expected_records.iter().zip(given_records) {
        if expected.data != given.data {
            return Err(format!(
                "expected the record \"{expected}\" to have the data {}, got {}",
                hex::encode(&expected.data),
                hex::encode(&given.data),
            ));
        }
    }
    Ok(())
}

/// A hook that asks is called again, and any of its verdicts may fit. Fails with all of them.
fn check_hook(trace: &Trace, hook: HookKind, expected: &str) -> Result<(), String> {
    let mut verdicts: Vec<String> = trace.calls(hook).map(describe).collect();
    if verdicts.is_empty() {
        verdicts.push(NOT_CALLED.into());
    }
    if verdicts.iter().any(|verdict| fits(expected, verdict)) {
        return Ok(());
    }
    Err(verdicts.join(", then "))
}

fn describe(step: &Step) -> String {
    match &step.detail {
        Some(detail) => format!("{}: {detail}", step.verdict),
        None => step.verdict.clone(),
    }
}

/// An expectation may stop early: "refuse" fits "refuse NXDOMAIN".
fn fits(expected: &str, actual: &str) -> bool {
    let words = |text: &str| -> Vec<String> {
        let words = text.split([' ', ':']).filter(|word| !word.is_empty());
        words.map(str::to_lowercase).collect()
    };
    !expected.trim().is_empty() && words(actual).starts_with(&words(expected))
}
