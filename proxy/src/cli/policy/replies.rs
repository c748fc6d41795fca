//! What the backends would reply, as a case or the command line gives it.

use clap::Args;
use namegate_core::diagnostic::ParseError;
use namegate_core::follow_up::{Cause, Step};
use namegate_core::name::Name;
use namegate_core::verdict::Question;
use namegate_core::wire::{Answer, parse_rcode};

use crate::cli::output;
use crate::explain::{WrittenRecord, parse_reply_rcode, parse_type, to_answer};

#[derive(Default)]
pub struct Replies {
    pub to_query: Option<Answer>,
    /// No question is there twice. One without a pool stands for every pool.
    pub to_follow_ups: Vec<(Question, Answer)>,
}

/// One `--follow-up`: a record of the reply to a question, or its response code.
#[derive(Clone)]
pub struct FollowUpPart {
    question: Question,
    rcode: Option<u16>,
    record: Option<WrittenRecord>,
}

#[derive(Args)]
pub struct ReplyArguments {
    /// A record of the backend's reply, for the response hook; may be repeated
    #[arg(long, value_name = "RECORD")]
    reply: Vec<WrittenRecord>,
    /// The code of the backend's reply, or `timeout`
    #[arg(long, value_name = "RCODE", value_parser = parse_reply_rcode)]
    reply_rcode: Option<u16>,
    /// A record or the code of the reply to a follow-up; may be repeated
    #[arg(long, value_name = "NAME TYPE = RECORD|RCODE")]
    follow_up: Vec<FollowUpPart>,
}

impl From<ReplyArguments> for Replies {
    fn from(given: ReplyArguments) -> Self {
        let follow_ups = given.follow_up.iter().flat_map(|part| &part.record);
        for written in given.reply.iter().chain(follow_ups) {
            if let Some(warning) = &written.warning {
                output::print_warnings(&[format!("a reply's record {warning}")]);
            }
        }
        let mut replies = Self::default();
        if !given.reply.is_empty() || given.reply_rcode.is_some() {
            replies.to_query = Some(to_answer(given.reply_rcode, given.reply));
        }
        for part in given.follow_up {
            replies.add_follow_up(part.question, part.rcode, part.record);
        }
        replies
    }
}

impl Replies {
    /// Adds to what is already known of the reply to `question`.
    pub fn add_follow_up(
        &mut self,
        question: Question,
        rcode: Option<u16>,
        records: impl IntoIterator<Item = WrittenRecord>,
    ) {
        let more = to_answer(rcode, records);
        match self
            .to_follow_ups
            .iter_mut()
            .find(|(known, _)| *known == question)
        {
            Some((_, reply)) => {
                reply.rcode = rcode.unwrap_or(reply.rcode);
                reply.records.extend(more.records);
            }
            None => self.to_follow_ups.push((question, more)),
        }
    }

    /// The reply of `pool` to `step`, with the question under which it was given, if a follow-up's.
    pub fn find(&self, step: &Step, pool: &str) -> Option<(Option<&Question>, &Answer)> {
        if step.cause == Cause::Client {
            return Some((None, self.to_query.as_ref()?));
        }
        let given_for = |pool: Option<&str>| {
            self.to_follow_ups.iter().find(|(question, _)| {
                question.name == step.name
                    && question.qtype == step.qtype
                    && question.pool.as_deref() == pool
            })
        };
        let (question, reply) = given_for(Some(pool)).or_else(|| given_for(None))?;
        Some((Some(question), reply))
    }
}

impl std::str::FromStr for FollowUpPart {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let Some((question, value)) = text.split_once('=') else {
            return Err(ParseError::new(
                "has no \"=\"",
                "write it as 'NAME TYPE = RECORD' or 'NAME TYPE = RCODE'",
            ));
        };
        let rcode = parse_rcode(value.trim());
        let record = match rcode {
            Some(_) => None,
            None => Some(value.parse()?),
        };
        Ok(Self {
            question: parse_follow_up(question)?,
            rcode,
            record,
        })
    }
}

/// `NAME [TYPE]`.
pub fn parse_question(text: &str) -> Result<(Name, u16), ParseError> {
    let text = text.trim();
    let (name, qtype) = text.split_once(char::is_whitespace).unwrap_or((text, "A"));
    Ok((name.parse()?, parse_type(qtype.trim())?))
}

/// `NAME [TYPE] [pool POOL]`, as the verdict `ask` is written.
pub fn parse_follow_up(text: &str) -> Result<Question, ParseError> {
    let (question, pool) = match text.split_once(" pool ") {
        Some((question, pool)) => (question, Some(pool.trim().into())),
        None => (text, None),
    };
    let (name, qtype) = parse_question(question)?;
    Ok(Question { name, qtype, pool })
}
