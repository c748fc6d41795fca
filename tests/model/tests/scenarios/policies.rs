//! Reads a scenario's `policy` steps.

use namegate_core::policy::PolicyCall;
use namegate_core::verdict::{PolicyFailure, Question, Verdict};
use namegate_core::wire::{Answer, parse_type, rcode_text};
use namegate_model::{NOERROR, PolicyResult, REFUSED, ScriptedPolicies};

use crate::facts::{self, Conditions, Subject};
use crate::messages;
use crate::syntax::{self, Result, Step};

/// `policy NAME query|response CONDITIONS => VERDICT`
pub fn add_script(policies: &ScriptedPolicies, step: &mut Step) -> Result {
    let name = step.left.word("the policy's name")?;
    let hooks = [("query", Hook::Query), ("response", Hook::Response)];
    let hook = syntax::choice(&step.left.word("the hook")?, &hooks)?;
    let conditions = Conditions::read(&mut step.left, &[CALL, facts::MESSAGE])?;
    let result = read_result(step)?;
    policies.add(move |call, response| {
        let called = if response.is_some() {
            Hook::Response
        } else {
            Hook::Query
        };
        let is_match = *call.policy().config.name == *name
            && called == hook
            && conditions.hold_for(&Call { call, response });
        is_match.then(|| answered(call, &result))
    });
    Ok(())
}

/// A question whose reply is known becomes that reply.
fn answered(call: &PolicyCall<'_>, result: &PolicyResult) -> PolicyResult {
    if let (Ok(Verdict::Ask(question)), Some(history)) = (result, call.history)
        && let Some(reply) = history.reply_to(question)
    {
        let mut answer = reply.clone();
        for record in &mut answer.records {
            if record.name == question.name.to_string() {
                record.name = call.query.canonical_name().to_string();
            }
        }
        return Ok(Verdict::Answer(answer));
    }
    result.clone()
}

#[derive(Clone, Copy, PartialEq)]
enum Hook {
    Query,
    Response,
}

fn read_result(step: &mut Step) -> Result<PolicyResult> {
    let verdict = match step.right.word("the verdict after =>")?.as_str() {
        "pass" => Verdict::Pass,
        "pool" => Verdict::Pool(step.right.word("the pool")?.into()),
        "drop" => Verdict::Drop,
        "truncate" => Verdict::Truncate,
        "refuse" => Verdict::Refuse {
            rcode: messages::rcode(&mut step.right)?.unwrap_or(REFUSED),
            reason: step.right.text("reason").unwrap_or_default(),
        },
        "answer" => Verdict::Answer(Answer {
            rcode: messages::rcode(&mut step.right)?.unwrap_or(NOERROR),
            records: messages::records(&step.take_body())?,
        }),
        "ask" => Verdict::Ask(Question {
            name: syntax::parse(&step.right.word("the name")?)?,
            qtype: parse_type(&step.right.word("the type")?).ok_or("that is not a type")?,
            pool: step.right.text("pool"),
        }),
        "fail" => {
            let kind = syntax::parse(&step.right.word("the kind of failure")?)?;
            return Ok(Err(PolicyFailure::new(kind, "the scenario says so")));
        }
        other => {
            let known = [
                "pass", "pool", "drop", "truncate", "refuse", "answer", "ask", "fail",
            ];
            return Err(syntax::unknown(other, known));
        }
    };
    Ok(Ok(verdict))
}

const CALL: &[&str] = &["tenant", "pool"];

/// Its message facts are the query's, except that `rcode` is the response's in a response hook.
struct Call<'a> {
    call: &'a PolicyCall<'a>,
    response: Option<&'a Answer>,
}

impl Subject for Call<'_> {
    fn fact(&self, fact: &str) -> Option<String> {
        let PolicyCall {
            snapshot,
            tenant,
            pool,
            query,
            ..
        } = self.call;
        Some(match (fact, self.response) {
            ("tenant", _) => tenant.name.to_string(),
            ("pool", _) => facts::or_none(pool.map(|slot| &snapshot.pools[slot].name)),
            ("rcode", Some(response)) => rcode_text(response.rcode),
            _ => return query.fact(fact),
        })
    }
}
