//! Queries that may be as odd as a test needs, and replies read by hickory.

use hickory_proto::op::Message;
use hickory_proto::rr::RData;
use namegate_core::wire::{MessageRef, class, edns, flag, get_u16, parse_type, write_frame};

#[derive(Clone)]
pub struct Query {
    pub id: u16,
    pub flags: u16,
    question: Vec<u8>,
    /// The advertised size and the flags of its OPT, if it has one.
    pub opt: Option<(u16, u16)>,
    options: Vec<u8>,
    /// Whole additional records, after the OPT.
    after: Vec<Vec<u8>>,
}

/// `NAME [TYPE]`, in the letter case that it is written in. The type is TXT by default.
impl<T: AsRef<str>> From<T> for Query {
    fn from(text: T) -> Self {
        let (name, qtype) = text
            .as_ref()
            .split_once(' ')
            .unwrap_or((text.as_ref(), "TXT"));
        let mut question = Vec::new();
        for label in name.split('.').filter(|label| !label.is_empty()) {
            let label = unescape(label);
            question.push(label.len() as u8);
            question.extend(label);
        }
        question.push(0);
        question.extend(parse_type(qtype).unwrap().to_be_bytes());
        question.extend(class::IN.to_be_bytes());
        Self {
            id: 0,
            flags: flag::RD,
            question,
            opt: Some((1232, 0)),
            options: Vec::new(),
            after: Vec::new(),
        }
    }
}

/// `\DDD` stands for the byte with that decimal value.
fn unescape(label: &str) -> Vec<u8> {
    let mut parts = label.split('\\');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        let (digits, rest) = part.split_at(3);
        bytes.push(digits.parse().expect("an escape is three decimal digits"));
        bytes.extend(rest.bytes());
    }
    bytes
}

impl Query {
    pub fn id(self, id: u16) -> Self {
        Self { id, ..self }
    }

    pub fn flags(self, flags: u16) -> Self {
        Self { flags, ..self }
    }

    pub fn opt(self, opt: Option<(u16, u16)>) -> Self {
        Self { opt, ..self }
    }

    pub fn class(mut self, class: u8) -> Self {
        *self.question.last_mut().unwrap() = class;
        self
    }

    pub fn option(mut self, code: u16, payload: &[u8]) -> Self {
        edns::write_option(&mut self.options, code, &[payload]);
        self
    }

    pub fn record(mut self, record: &[u8]) -> Self {
        self.after.push(record.into());
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let additional = self.after.len() as u16 + u16::from(self.opt.is_some());
        let mut bytes: Vec<u8> = [self.id, self.flags, 1, 0, 0, additional]
            .into_iter()
            .flat_map(u16::to_be_bytes)
            .collect();
        bytes.extend(&self.question);
        if let Some((size, flags)) = self.opt {
            edns::write_opt(&mut bytes, size, 0, flags, |out| out.extend(&self.options));
        }
        [bytes, self.after.concat()].concat()
    }

    pub fn frame(&self) -> Vec<u8> {
        let mut frame = Vec::new();
        write_frame(&mut frame, &self.bytes());
        frame
    }
}

#[derive(Debug)]
pub struct Reply {
    pub bytes: Vec<u8>,
    pub message: Message,
}

impl Reply {
    #[track_caller]
    pub fn new(bytes: Vec<u8>) -> Self {
        Self {
            message: Message::from_vec(&bytes).expect("hickory reads the reply"),
            bytes,
        }
    }

    pub fn view(&self) -> MessageRef<'_> {
        MessageRef::parse(&self.bytes).unwrap()
    }

    pub fn rcode(&self) -> u16 {
        self.message.metadata.response_code.into()
    }

    pub fn has(&self, flag: u16) -> bool {
        self.view().flags() & flag != 0
    }

    pub fn option(&self, code: u16) -> Option<&[u8]> {
        edns::find(self.view().options(), code)
    }

    /// Its response code and its Extended DNS Error.
    pub fn why(&self) -> (u16, Option<u16>) {
        (
            self.rcode(),
            self.option(edns::EXTENDED_ERROR)
                .map(|payload| get_u16(payload, 0)),
        )
    }

    /// The data of its first answer, or else its response code.
    pub fn text(&self) -> String {
        match self.message.answers.first().map(|record| &record.data) {
            Some(RData::TXT(text)) => String::from_utf8_lossy(&text.txt_data[0]).into_owned(),
            Some(other) => other.to_string(),
            None => namegate_core::wire::rcode_text(self.rcode()),
        }
    }

    /// Which mock backend answered.
    pub fn backend(&self) -> String {
        self.text().split(' ').next().unwrap().into()
    }

    /// Which tenant the mock backend was told of, or else the response code.
    pub fn tenant(&self) -> String {
        self.text().rsplit(' ').next().unwrap().into()
    }

    pub fn ttl(&self) -> u32 {
        self.message
            .answers
            .iter()
            .chain(&self.message.authorities)
            .next()
            .expect("a record")
            .ttl
    }
}
