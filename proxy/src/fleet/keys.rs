//! Ed25519 keys, in the PEM files that OpenSSL also reads and writes.

use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use namegate_core::diagnostic::Diagnostic;
use namegate_core::document;
use ring::rand::SystemRandom;
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{PrivatePkcs8KeyDer, SubjectPublicKeyInfoDer};

use crate::fs::read_limited;

const MAX_KEY_FILE_BYTES: usize = 16 << 10;
/// The DER that stands before a key's 32 bytes (RFC 8410 §7 and §4).
const PRIVATE_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
const PUBLIC_PREFIX: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

type PublicKey = [u8; 32];

pub struct SigningKey(Ed25519KeyPair);

impl SigningKey {
    pub fn load(path: &Path) -> Result<Self, Diagnostic> {
        let fix = "name the private key that `namegate fleet init --key FILE` wrote";
        let der: PrivatePkcs8KeyDer<'_> = read_pem(path, "private", fix)?;
        Ed25519KeyPair::from_pkcs8_maybe_unchecked(der.secret_pkcs8_der())
            .map(Self)
            .map_err(|_| problem(path, "it is not an Ed25519 key", fix))
    }

    #[cfg(test)]
    pub(super) fn from_seed(seed: &[u8; 32]) -> Self {
        Self(Ed25519KeyPair::from_seed_unchecked(seed).expect("any 32 bytes are a seed"))
    }

    pub(super) fn sign(&self, message: &[u8]) -> Vec<u8> {
        self.0.sign(message).as_ref().to_vec()
    }

    fn public_key(&self) -> PublicKey {
        let bytes = self.0.public_key().as_ref();
        bytes.try_into().expect("an Ed25519 key has 32 bytes")
    }
}

/// The keys whose signatures count.
#[derive(Clone)]
pub struct Trust(Vec<PublicKey>);

impl Trust {
    pub fn load(paths: &[PathBuf]) -> Result<Self, Diagnostic> {
        let keys = paths.iter().map(|path| load_public_key(path));
        keys.collect::<Result<_, _>>().map(Self)
    }

    pub fn only(key: &SigningKey) -> Self {
        Self(vec![key.public_key()])
    }

    pub fn includes(&self, key: &SigningKey) -> bool {
        self.0.contains(&key.public_key())
    }

    pub(super) fn verifies(&self, message: &[u8], signature: &[u8]) -> bool {
        self.0.iter().any(|key| {
            let key = UnparsedPublicKey::new(&ED25519, key);
            key.verify(message, signature).is_ok()
        })
    }
}

/// Writes `path` and `path.pub` where they are absent, and replaces neither. Gives those that it
/// wrote.
pub fn create_key_pair(path: &Path) -> Result<Vec<PathBuf>, Diagnostic> {
    let public_path = path.with_added_extension("pub");
    let mut written = Vec::new();
    if !path.exists() {
        if public_path.exists() {
            let cause = "its private key is not beside it";
            let fix = "put that key back, or give the new pair another name";
            return Err(problem(&public_path, cause, fix));
        }
        let seed: [u8; 32] = ring::rand::generate(&SystemRandom::new())
            .map_err(|_| problem(path, "the system gave no random numbers", "try again"))?
            .expose();
        write_pem(path, "PRIVATE", &[PRIVATE_PREFIX, &seed].concat(), 0o600)?;
        written.push(path.into());
    }
    let public_key = SigningKey::load(path)?.public_key();
    if !public_path.exists() {
        let der = [PUBLIC_PREFIX, &public_key].concat();
        write_pem(&public_path, "PUBLIC", &der, 0o644)?;
        written.push(public_path);
    } else if load_public_key(&public_path)? != public_key {
        let cause = "it does not belong to the private key beside it";
        return Err(problem(&public_path, cause, "move one of the two away"));
    }
    Ok(written)
}

fn load_public_key(path: &Path) -> Result<PublicKey, Diagnostic> {
    let fix = "name the FILE.pub that `namegate fleet init --key FILE` wrote";
    let der: SubjectPublicKeyInfoDer<'_> = read_pem(path, "public", fix)?;
    let key = der.strip_prefix(PUBLIC_PREFIX);
    key.and_then(|key| key.try_into().ok())
        .ok_or_else(|| problem(path, "it is not an Ed25519 key", fix))
}

fn read_pem<T: PemObject>(path: &Path, kind: &str, fix: &str) -> Result<T, Diagnostic> {
    let bytes = read_limited(path, MAX_KEY_FILE_BYTES)
        .map_err(|error| problem(path, format!("it cannot be read: {error}"), fix))?;
    let text = document::decode(&path.display().to_string(), &bytes)?;
    T::from_pem_slice(text.as_bytes())
        .map_err(|_| problem(path, format!("it holds no {kind} key"), fix))
}

fn write_pem(path: &Path, kind: &str, der: &[u8], mode: u32) -> Result<(), Diagnostic> {
    let body = BASE64_STANDARD.encode(der);
    let text = format!("-----BEGIN {kind} KEY-----\n{body}\n-----END {kind} KEY-----\n");
    let write = || {
        let mut options = OpenOptions::new();
        let mut file = options.write(true).create_new(true).mode(mode).open(path)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()
    };
    write().map_err(|error| {
        let cause = format!("it cannot be written: {error}");
        problem(path, cause, "check the path")
    })
}

fn problem(path: &Path, cause: impl AsRef<str>, fix: &str) -> Diagnostic {
    Diagnostic::new(&path.display().to_string(), 0, cause, fix)
}
