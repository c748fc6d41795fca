//! Backends that do what a scenario's `on` and `backend` steps say.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use namegate_core::name::Name;
use namegate_core::time::Time;
use namegate_core::wire::{Record, Section, edns, flag, rtype};
use namegate_model::{BackendQuery, Backends, Connection, Delivery, NOERROR, Seen};

use crate::facts::{self, Conditions, Send};
use crate::messages;
use crate::syntax::{self, Arguments, Result, Step};

const USUAL_DELAY: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct ScriptedBackends {
    pub servers: HashMap<SocketAddr, Server>,
    /// The last one that matches a query decides.
    scripts: Vec<Script>,
    /// By lower-cased name, and type.
    send_counts: HashMap<(Vec<u8>, u16), usize>,
    /// Each send's [`Send::number`], by its index.
    send_numbers: Vec<usize>,
    /// When a serial server is done with what it has on each connection, by the connection's index.
    busy_until: HashMap<usize, Time>,
}

#[derive(Clone, Copy, Default)]
pub struct Server {
    pub state: State,
    pub order: Order,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum State {
    #[default]
    Running,
    /// It refuses connections.
    Stopped,
    /// Nothing comes back from it, not even a refusal.
    Frozen,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Order {
    #[default]
    Concurrent,
    /// It works on one query of a connection at a time.
    Serial,
}

impl ScriptedBackends {
    /// `on CONDITIONS => ACTION`
    pub fn add_script(&mut self, step: &mut Step) -> Result {
        let conditions = Conditions::read(&mut step.left, &[facts::SEND, facts::MESSAGE])?;
        let action = match step.right.word("the action after =>")?.as_str() {
            "reply" => {
                let body = step.take_body();
                Action::Reply(ReplyScript::read(&mut step.right, &body)?)
            }
            "ignore" => Action::Ignore,
            "close" => Action::Close,
            other => return Err(syntax::unknown(other, ["reply", "ignore", "close"])),
        };
        self.scripts.push(Script {
            line: step.line,
            conditions,
            action,
            after: step
                .right
                .read("after", syntax::duration)?
                .unwrap_or(USUAL_DELAY),
            is_used: false,
        });
        Ok(())
    }

    /// The line of a script that decided no query.
    pub fn unused_script(&self) -> Option<usize> {
        self.scripts
            .iter()
            .find(|script| !script.is_used)
            .map(|script| script.line)
    }

    pub fn send<'a>(&self, query: &'a BackendQuery) -> Send<'a> {
        Send {
            query,
            number: self.send_numbers[query.index],
        }
    }

    fn server(&self, address: SocketAddr) -> Server {
        self.servers.get(&address).copied().unwrap_or_default()
    }
}

impl Backends for ScriptedBackends {
    fn connect(&mut self, connection: &Connection) -> Option<(Duration, Delivery)> {
        match self.server(connection.backend).state {
            State::Stopped => Some((Duration::ZERO, Delivery::Closed)),
            State::Frozen if !connection.is_udp => None,
            State::Frozen | State::Running => Some((Duration::ZERO, Delivery::Connected)),
        }
    }

    fn serve(&mut self, query: &BackendQuery) -> Vec<(Duration, Delivery)> {
        let view = query.view();
        let key = (view.name().to_ascii_lowercase(), view.qtype());
        let count = self.send_counts.entry(key).or_default();
        *count += 1;
        self.send_numbers.push(*count);

        let server = self.server(query.connection.backend);
        if server.state != State::Running {
            return Vec::new();
        }
        let send = self.send(query);
        let mut scripts = self.scripts.iter_mut().rev();
        let (mut after, delivery) = match scripts.find(|it| it.conditions.hold_for(&send)) {
            None => (
                USUAL_DELAY,
                Delivery::Message(ReplyScript::default().bytes(query)),
            ),
            Some(script) => {
                script.is_used = true;
                match &script.action {
                    Action::Reply(reply) => (script.after, Delivery::Message(reply.bytes(query))),
                    Action::Close => (script.after, Delivery::Closed),
                    Action::Ignore => return Vec::new(),
                }
            }
        };
        if server.order == Order::Serial {
            let busy_until = self.busy_until.entry(query.connection.index).or_default();
            *busy_until = query.at.max(*busy_until) + after;
            after = *busy_until - query.at;
        }
        vec![(after, delivery)]
    }
}

struct Script {
    line: usize,
    conditions: Conditions,
    action: Action,
    after: Duration,
    is_used: bool,
}

enum Action {
    Reply(ReplyScript),
    Ignore,
    Close,
}

/// How a reply differs from the usual one, which the default gives.
#[derive(Default)]
struct ReplyScript {
    rcode: u16,
    /// Set beside QR, RA and the query's own.
    flags: u16,
    /// They take the place of the usual answer.
    records: Option<Vec<Record>>,
    ttl: Option<u32>,
    /// How many more answers there are, of 100 bytes each.
    filler: usize,
    omits_opt: bool,
    omits_question: bool,
    /// They take the place of the query's, which are otherwise echoed.
    options: Option<Vec<(u16, Vec<u8>)>>,
    /// A whole additional record, after the OPT.
    appended: Option<Vec<u8>>,
}

impl ReplyScript {
    fn read(arguments: &mut Arguments, body: &[String]) -> Result<Self> {
        let rcode = messages::rcode(arguments)?.unwrap_or(NOERROR);
        let mut omits = |key| {
            let none = arguments.read(key, |text| syntax::choice(text, &[("none", ())]));
            none.map(|none| none.is_some())
        };
        let has_own_records = omits("records")? || rcode != NOERROR || !body.is_empty();
        Ok(Self {
            rcode,
            omits_opt: omits("edns")?,
            omits_question: omits("question")?,
            records: has_own_records.then_some(messages::records(body)?),
            flags: messages::flags(arguments)?.unwrap_or(0),
            ttl: arguments.value("ttl")?,
            filler: arguments.value("filler")?.unwrap_or(0),
            options: messages::options(arguments)?,
            appended: arguments.read("append", syntax::bytes)?,
        })
    }

    fn bytes(&self, sent: &BackendQuery) -> Vec<u8> {
        let query = sent.view();
        let mut sections: [Vec<Vec<u8>>; 3] = Default::default();
        let ttl = self.ttl.unwrap_or(300);
        let answers = &mut sections[Section::Answer as usize];
        if self.records.is_none() {
            let backend = messages::address_text(sent.connection.backend);
            answers.push(Seen::txt(
                ttl,
                &format!("{backend} {}", facts::or_none(sent.told())),
            ));
        }
        answers.extend(vec![Seen::record(rtype::TXT, ttl, &[87; 88]); self.filler]);
        for record in self.records.iter().flatten() {
            sections[record.section as usize].push(encode(record));
        }

        let additional = &mut sections[Section::Additional as usize];
        if query.has_opt() && !self.omits_opt {
            let mut opt = Vec::new();
            edns::write_opt(&mut opt, 4096, self.rcode, query.edns_flags(), |out| {
                let Some(options) = &self.options else {
                    return out.extend(query.options());
                };
                for (code, data) in options {
                    edns::write_option(out, *code, &[data]);
                }
            });
            additional.push(opt);
        }
        if let Some(record) = &self.appended {
            additional.push(record.clone());
        }

        let flags = flag::QR | flag::RA | query.flags() | self.flags | self.rcode & flag::RCODE;
        let question = if self.omits_question {
            &[]
        } else {
            query.question()
        };
        let [answers, authority, additional] = sections.each_ref().map(|it| it.len() as u16);
        let questions = u16::from(!question.is_empty());
        let header = [query.id(), flags, questions, answers, authority, additional];
        let header = header.map(u16::to_be_bytes);
        [header.as_flattened(), question, &sections.concat().concat()].concat()
    }
}

fn encode(record: &Record) -> Vec<u8> {
    let owner: Name = record.name.parse().expect("the record was parsed");
    [
        owner.wire(),
        &record.rtype.to_be_bytes(),
        &record.class.to_be_bytes(),
        &record.ttl.to_be_bytes(),
        &(record.data.len() as u16).to_be_bytes(),
        &record.data,
    ]
    .concat()
}
