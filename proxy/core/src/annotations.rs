//! What policies attach to a query beside their verdicts: tags, EDNS options, and a way round the
//! cache.
//!
//! A tenant's own policies can neither change what the platform's have set, nor pass their tags off
//! as the platform's.

use crate::diagnostic::printable;
use crate::wire::{MessageRef, OwnedMessage, UDP_LIMIT, edns, get_u16, set_u16};

/// For each [`Author`], so that neither can crowd the other out.
const MAX_ANNOTATIONS: usize = 16;
const MAX_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Author {
    Platform,
    Tenant,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Annotation {
    Tag {
        key: String,
        value: String,
    },
    /// For the backend. Without data, the option is removed.
    QueryOption(u16, Option<Vec<u8>>),
    /// For the client.
    ReplyOption(u16, Option<Vec<u8>>),
    SkipCache,
}

#[derive(Clone, Debug, Default)]
pub struct Annotations(Vec<(Author, Annotation)>);

impl Annotations {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Gives false, and changes nothing, if `author` may not set it or has no room for it.
    pub fn set(&mut self, author: Author, new: Annotation) -> bool {
        let is_tag = matches!(new, Annotation::Tag { .. });
        let mut count = 1;
        let mut bytes = new.bytes();
        for (by, known) in &self.0 {
            if known.is_replaced_by(&new) {
                if !is_tag && *by == Author::Platform && author == Author::Tenant {
                    return false;
                }
            } else if *by == author {
                count += 1;
                bytes += known.bytes();
            }
        }
        if count > MAX_ANNOTATIONS || bytes > MAX_BYTES || !new.is_valid() {
            return false;
        }
        self.0
            .retain(|(by, known)| !known.is_replaced_by(&new) || (is_tag && *by != author));
        self.0.push((author, new));
        true
    }

    /// A tenant's policy sees the platform's tag unless it has one of its own.
    pub fn tag(&self, reader: Author, wanted: &str) -> Option<&str> {
        let set_by = |author| {
            self.0.iter().find_map(|(by, annotation)| match annotation {
                Annotation::Tag { key, value } if *by == author && key == wanted => Some(&**value),
                _ => None,
            })
        };
        set_by(reader).or_else(|| set_by(Author::Platform))
    }

    pub fn skips_cache(&self) -> bool {
        self.all().any(|it| *it == Annotation::SkipCache)
    }

    pub fn edits_query(&self) -> bool {
        self.query_options().next().is_some()
    }

    /// `query` as if the client had sent it with the policies' options, so that the pool's own
    /// rules on options and on caching hold for them too. It must not be signed.
    pub fn edit_query(&self, query: MessageRef<'_>) -> OwnedMessage {
        if !self.edits_query() {
            return query.to_owned();
        }
        let options = edit_options(query.options(), self.query_options());
        let mut bytes = Vec::new();
        query
            .write_without_opt(&mut bytes)
            .expect("validation wrote this query out once already");
        let additional = get_u16(&bytes, 10) + 1;
        set_u16(&mut bytes, 10, additional);
        let size = query.udp_size().unwrap_or(UDP_LIMIT);
        edns::write_opt(&mut bytes, size, 0, query.edns_flags(), |out| {
            out.extend_from_slice(&options)
        });
        // Only a query whose records grew to nearly 64 KiB as they were written out can fail here.
        match MessageRef::parse(&bytes) {
            Ok(edited) => edited.to_owned(),
            Err(_) => {
                let bare = query.with_question(&query.canonical_name(), query.qtype());
                self.edit_query(bare.as_ref())
            }
        }
    }

    /// Takes out of a backend's reply the options that echo what the client never sent.
    pub fn remove_echoes(&self, reply_options: &mut Vec<u8>) {
        if self.edits_query() {
            let removals = self.query_options().map(|(code, _)| (code, None));
            *reply_options = edit_options(reply_options, removals);
        }
    }

    pub fn edit_reply(&self, options: &mut Vec<u8>) {
        if !self.is_empty() {
            *options = edit_options(options, self.reply_options());
        }
    }

    /// Forgets what concerns one exchange with a backend. The next step's hooks may set it again.
    pub fn end_step(&mut self) {
        self.0.retain(|(_, annotation)| {
            matches!(
                annotation,
                Annotation::Tag { .. } | Annotation::ReplyOption(..)
            )
        });
    }

    /// What has been set since `before`, as `explain` and the log say it.
    pub fn changes_since(&self, before: &Self) -> Vec<String> {
        let new = self.0.iter().filter(|it| !before.0.contains(it));
        new.map(|(_, annotation)| annotation.describe()).collect()
    }

    fn all(&self) -> impl Iterator<Item = &Annotation> + Clone {
        self.0.iter().map(|(_, annotation)| annotation)
    }

    fn query_options(&self) -> impl Iterator<Item = (u16, Option<&[u8]>)> + Clone {
        self.all().filter_map(|annotation| match annotation {
            Annotation::QueryOption(code, data) => Some((*code, data.as_deref())),
            _ => None,
        })
    }

    fn reply_options(&self) -> impl Iterator<Item = (u16, Option<&[u8]>)> + Clone {
        self.all().filter_map(|annotation| match annotation {
            Annotation::ReplyOption(code, data) => Some((*code, data.as_deref())),
            _ => None,
        })
    }
}

impl Annotation {
    fn is_replaced_by(&self, new: &Self) -> bool {
        match (self, new) {
            (Self::Tag { key: a, .. }, Self::Tag { key: b, .. }) => a == b,
            (Self::QueryOption(a, _), Self::QueryOption(b, _))
            | (Self::ReplyOption(a, _), Self::ReplyOption(b, _)) => a == b,
            (Self::SkipCache, Self::SkipCache) => true,
            _ => false,
        }
    }

    fn bytes(&self) -> usize {
        match self {
            Self::Tag { key, value } => key.len() + value.len(),
            Self::QueryOption(_, data) | Self::ReplyOption(_, data) => {
                data.as_ref().map_or(0, Vec::len)
            }
            Self::SkipCache => 0,
        }
    }

    /// Options that concern one hop are the proxy's, and a client would discard a reply with a
    /// subnet that it did not send.
    fn is_valid(&self) -> bool {
        use edns::{COOKIE, EXTENDED_ERROR, KEEPALIVE, PADDING, SUBNET};
        match self {
            Self::QueryOption(COOKIE | KEEPALIVE | PADDING, _)
            | Self::ReplyOption(COOKIE | KEEPALIVE | PADDING | SUBNET, _) => false,
            Self::QueryOption(SUBNET, Some(data)) => edns::Subnet::parse(data).is_some(),
            Self::ReplyOption(EXTENDED_ERROR, Some(data)) => data.len() >= 2,
            _ => true,
        }
    }

    fn describe(&self) -> String {
        let option = |leg, code, data: &Option<Vec<u8>>| match data {
            Some(data) => format!("{leg} option {code} = {}", hex::encode(data)),
            None => format!("no {leg} option {code}"),
        };
        printable(&match self {
            Self::Tag { key, value } => format!("tag {key} = {value}"),
            Self::ReplyOption(edns::EXTENDED_ERROR, Some(data)) => {
                let text = String::from_utf8_lossy(&data[2..]);
                format!("extended error {} {text:?}", get_u16(data, 0))
            }
            Self::QueryOption(code, data) => option("query", code, data),
            Self::ReplyOption(code, data) => option("reply", code, data),
            Self::SkipCache => "skip the cache".into(),
        })
    }
}

fn edit_options<'a>(
    options: &[u8],
    edits: impl Iterator<Item = (u16, Option<&'a [u8]>)> + Clone,
) -> Vec<u8> {
    let mut edited = Vec::new();
    for (code, data) in edns::options(options) {
        if !edits.clone().any(|(replaced, _)| replaced == code) {
            edns::write_option(&mut edited, code, &[data]);
        }
    }
    for (code, data) in edits {
        if let Some(data) = data {
            edns::write_option(&mut edited, code, &[data]);
        }
    }
    edited
}

#[cfg(test)]
mod tests {
    use super::Author::{Platform, Tenant};
    use super::*;

    fn tag(key: &str, value: &str) -> Annotation {
        Annotation::Tag {
            key: key.into(),
            value: value.into(),
        }
    }

    #[test]
    fn annotations_of_a_tenant_never_stand_in_for_the_platform_s() {
        let mut all = Annotations::default();
        assert!(all.set(Platform, tag("tier", "free")));
        assert_eq!(all.tag(Tenant, "tier"), Some("free"));
        assert!(all.set(Tenant, tag("tier", "paid")) && all.set(Tenant, tag("trusted", "yes")));
        assert_eq!(all.tag(Tenant, "tier"), Some("paid"));
        assert_eq!(all.tag(Platform, "tier"), Some("free"));
        assert_eq!(all.tag(Platform, "trusted"), None);

        assert!(all.set(Tenant, Annotation::ReplyOption(65001, Some(vec![1]))));
        assert!(all.set(Platform, Annotation::ReplyOption(65001, Some(vec![2]))));
        assert!(!all.set(Tenant, Annotation::ReplyOption(65001, None)));
        let mut options = Vec::new();
        all.edit_reply(&mut options);
        assert_eq!(Vec::from_iter(edns::options(&options)), [(65001, &[2][..])]);
    }

    #[test]
    fn annotations_are_bounded_for_each_author() {
        let mut all = Annotations::default();
        assert!(!all.set(Tenant, tag("long", &"x".repeat(MAX_BYTES))));
        for number in 0..MAX_ANNOTATIONS {
            assert!(all.set(Tenant, tag(&number.to_string(), "")));
        }
        assert!(!all.set(Tenant, tag("more", "")));
        assert!(all.set(Tenant, tag("0", "replaced")));
        assert!(all.set(Platform, tag("more", "")));
        assert!(!all.set(
            Platform,
            Annotation::QueryOption(edns::SUBNET, Some(vec![9]))
        ));
        assert!(!all.set(Platform, Annotation::ReplyOption(edns::COOKIE, None)));
    }
}
