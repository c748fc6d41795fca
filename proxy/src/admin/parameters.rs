//! Query parameters. One declaration reads them, refuses unknown ones, and documents them.

use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use axum::http::Uri;
use namegate_core::client::Transport;
use namegate_core::diagnostic::suggest;
use namegate_core::digest::Digest;
use namegate_core::name::Name;
use namegate_core::net::Prefix;
use namegate_core::outcome::{Outcome, Reason};
use utoipa::openapi::path::{Parameter, ParameterBuilder, ParameterIn};
use utoipa::openapi::{Object, Required, Type};

use super::error::ApiError;
use crate::api::{Rcode, Span};

/// Declares a struct that a handler takes as an argument, and names in `params(..)`. Each field is
/// a parameter, and its doc comment is the description.
macro_rules! query_parameters {
    (struct $name:ident { $($(#[doc = $doc:literal])+ $field:ident: $kind:ty,)* }) => {
        pub(super) struct $name {
            $($field: $kind,)*
        }

        impl<S: Sync> axum::extract::FromRequestParts<S> for $name {
            type Rejection = $crate::admin::error::ApiError;

            async fn from_request_parts(
                parts: &mut axum::http::request::Parts,
                _: &S,
            ) -> Result<Self, Self::Rejection> {
                let query = $crate::admin::parameters::Query::of(&parts.uri);
                query.refuse_all_but(&[$(stringify!($field)),*])?;
                Ok(Self { $($field: query.read(stringify!($field))?,)* })
            }
        }

        impl utoipa::IntoParams for $name {
            fn into_params(
                _: impl Fn() -> Option<utoipa::openapi::path::ParameterIn>,
            ) -> Vec<utoipa::openapi::path::Parameter> {
                vec![$($crate::admin::parameters::describe::<$kind>(
                    stringify!($field),
                    concat!($($doc),+),
                )),*]
            }
        }
    };
}
pub(super) use query_parameters;

/// A request's query string.
pub(super) struct Query<'a>(form_urlencoded::Parse<'a>);

impl<'a> Query<'a> {
    pub fn of(uri: &'a Uri) -> Self {
        let text = uri.query().unwrap_or_default();
        Self(form_urlencoded::parse(text.as_bytes()))
    }

    /// A misspelt `dry_run` must not become a real apply.
    pub fn refuse_all_but(&self, fields: &[&str]) -> Result<(), ApiError> {
        let known = || fields.iter().map(|field| parameter_name(field));
        for (key, _) in self.0 {
            if !known().any(|name| name == key) {
                let error = format!("unknown parameter {key:?}");
                return Err(ApiError::bad_request(error, suggest(&key, known())));
            }
        }
        Ok(())
    }

    /// Of a parameter that is repeated, the first counts.
    pub fn read<T: Field>(&self, field: &str) -> Result<T, ApiError> {
        let name = parameter_name(field);
        let mut pairs = self.0;
        let found = pairs.find(|(key, _)| key == name);
        T::read(name, found.as_ref().map(|(_, text)| &**text))
    }
}

pub(super) fn describe<T: Field>(field: &str, doc: &str) -> Parameter {
    ParameterBuilder::new()
        .name(parameter_name(field))
        .parameter_in(ParameterIn::Query)
        .required(T::REQUIRED)
        .description(Some(doc.trim()))
        .schema(Some(Object::with_type(T::TYPE)))
        .build()
}

fn parameter_name(field: &str) -> &str {
    field.trim_start_matches("r#")
}

/// The type of a field: a [`Value`] that is required, one that is optional, or a flag.
pub(super) trait Field: Sized {
    const TYPE: Type;
    const REQUIRED: Required = Required::False;

    fn read(name: &str, text: Option<&str>) -> Result<Self, ApiError>;
}

impl<T: Value> Field for T {
    const TYPE: Type = <T as Value>::TYPE;
    const REQUIRED: Required = Required::True;

    fn read(name: &str, text: Option<&str>) -> Result<Self, ApiError> {
        let Some(text) = text else {
            let error = format!("{name} is missing");
            return Err(ApiError::bad_request(error, format!("add ?{name}=...")));
        };
        text.parse().map_err(|why| {
            ApiError::bad_request(format!("{name}={text:?}: {why}"), "correct that parameter")
        })
    }
}

impl<T: Value> Field for Option<T> {
    const TYPE: Type = <T as Value>::TYPE;

    fn read(name: &str, text: Option<&str>) -> Result<Self, ApiError> {
        text.map(|text| T::read(name, Some(text))).transpose()
    }
}

impl Field for bool {
    const TYPE: Type = Type::Boolean;

    fn read(name: &str, text: Option<&str>) -> Result<Self, ApiError> {
        match text {
            None | Some("false" | "0") => Ok(false),
            Some("" | "true" | "1") => Ok(true),
            Some(other) => Err(ApiError::bad_request(
                format!("{name} cannot be {other:?}"),
                "use true or false",
            )),
        }
    }
}

pub(super) trait Value: FromStr<Err: Display> {
    const TYPE: Type = Type::String;
}

impl Value for u64 {
    const TYPE: Type = Type::Integer;
}

impl Value for f64 {
    const TYPE: Type = Type::Number;
}

impl Value for String {}
impl Value for Digest {}
impl Value for IpAddr {}
impl Value for Name {}
impl Value for Outcome {}
impl Value for Prefix {}
impl Value for Rcode {}
impl Value for Reason {}
impl Value for SocketAddr {}
impl Value for Span {}
impl Value for Transport {}
