//! Certificates for the listeners, and trust for backends.

use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, anyhow, bail, ensure};
use arc_swap::ArcSwap;
use der::Decode;
use der::asn1::{AnyRef, GeneralizedTime, UtcTime};
use hashbrown::HashMap;
use namegate_core::client::Transport;
use namegate_core::rules::BackendTransport;
use namegate_core::snapshot::Backend;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ClientHello, ParsedCertificate, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{
    ClientConfig, ConfigBuilder, DigitallySignedStruct, RootCertStore, ServerConfig,
    SignatureScheme, WantsVerifier,
};

use crate::fs::read_limited;
use crate::settings::{Certificate, Tls};

const MAX_PEM_BYTES: usize = 1 << 20;
/// A certificate that was issued just now must load on a host whose clock is behind.
const CLOCK_SKEW: Duration = Duration::from_secs(300);

#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but builds quickly with only a C compiler"
)]
fn provider() -> Arc<CryptoProvider> {
    // A client sends a key for the first group only, and P-384 takes milliseconds.
    let kx_groups = vec![
        ring::kx_group::X25519,
        ring::kx_group::SECP256R1,
        ring::kx_group::SECP384R1,
    ];
    Arc::new(CryptoProvider {
        kx_groups,
        ..ring::default_provider()
    })
}

/// Whatever the order, a rustls server picks P-384 if both sides have it, and spends a round trip
/// to ask for it.
fn listener_provider() -> Arc<CryptoProvider> {
    let mut provider = Arc::unwrap_or_clone(provider());
    provider
        .kx_groups
        .retain(|group| group.name() != rustls::NamedGroup::secp384r1);
    Arc::new(provider)
}

fn client_builder() -> ConfigBuilder<ClientConfig, WantsVerifier> {
    ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("ring has TLS 1.2 and 1.3")
}

pub fn alpn(transport: Transport) -> Vec<Vec<u8>> {
    match transport {
        Transport::Doq => vec![b"doq".into()],
        Transport::Doh => vec![b"h2".into(), b"http/1.1".into()],
        _ => vec![b"dot".into()],
    }
}

/// The listeners' certificates. The first is the default. Replacing them touches no open
/// connection.
#[derive(Debug)]
pub struct Certificates {
    files: Vec<Certificate>,
    /// One for each of `files`.
    loaded: ArcSwap<Vec<Arc<CertifiedKey>>>,
    has_reload_failed: AtomicBool,
}

impl Certificates {
    /// Those that are out of date load too, so that they cannot keep plain DNS from starting.
    pub fn load(settings: &Tls) -> anyhow::Result<Self> {
        let mut files = vec![settings.default_certificate()];
        files.extend_from_slice(&settings.more);
        let loaded = ArcSwap::from_pointee(load_all(&files)?);
        Ok(Self {
            files,
            loaded,
            has_reload_failed: AtomicBool::new(false),
        })
    }

    /// Keeps the old ones unless all the new ones load. One that is out of date never replaces one
    /// that is not.
    pub fn reload(&self) -> anyhow::Result<()> {
        let result = self.replace_all();
        self.has_reload_failed.store(result.is_err(), Relaxed);
        result
    }

    /// Whether the last reload kept the old ones.
    pub fn has_reload_failed(&self) -> bool {
        self.has_reload_failed.load(Relaxed)
    }

    fn replace_all(&self) -> anyhow::Result<()> {
        let all = load_all(&self.files)?;
        for ((files, old), new) in self.files.iter().zip(self.loaded.load().iter()).zip(&all) {
            if let (None, Some(why)) = (why_out_of_date(old), why_out_of_date(new)) {
                bail!("{} {why}", files.certificate.display());
            }
        }
        self.loaded.store(Arc::new(all));
        Ok(())
    }

    /// The files of those that clients refuse at this time, each with the reason.
    pub fn out_of_date(&self) -> Vec<(&Path, String)> {
        let loaded = self.loaded.load();
        let all = self.files.iter().zip(loaded.iter());
        all.filter_map(|(files, key)| Some((&*files.certificate, why_out_of_date(key)?)))
            .collect()
    }

    /// When each of those in service expires, and its file. The soonest is first.
    pub fn expiries(&self) -> Vec<(SystemTime, &Path)> {
        let loaded = self.loaded.load();
        let all = self.files.iter().zip(loaded.iter());
        let mut expiries: Vec<_> = all
            .filter_map(|(files, key)| Some((*validity(key)?.end(), &*files.certificate)))
            .collect();
        expiries.sort_unstable();
        expiries
    }

    /// One for each encrypted transport.
    pub fn server_configs(
        self: &Arc<Self>,
    ) -> anyhow::Result<HashMap<Transport, Arc<ServerConfig>>> {
        let mut configs = HashMap::new();
        for transport in [Transport::Doq, Transport::Dot, Transport::Doh] {
            configs.insert(transport, Arc::new(self.server_config(transport)?));
        }
        Ok(configs)
    }

    pub fn server_config(self: &Arc<Self>, transport: Transport) -> anyhow::Result<ServerConfig> {
        let builder = ServerConfig::builder_with_provider(listener_provider())
            .with_safe_default_protocol_versions()?;
        let mut config = builder
            .with_no_client_auth()
            .with_cert_resolver(self.clone());
        config.alpn_protocols = alpn(transport);
        config.ticketer = ring::Ticketer::new()?;
        Ok(config)
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let all = self.loaded.load();
        let (default, others) = all.split_first()?;
        if let Some(Ok(name)) = hello.server_name().map(ServerName::try_from)
            && let Some(key) = others.iter().find(|key| covers(key, &name))
        {
            return Some(key.clone());
        }
        Some(default.clone())
    }
}

fn covers(key: &CertifiedKey, name: &ServerName<'_>) -> bool {
    ParsedCertificate::try_from(&key.cert[0])
        .is_ok_and(|leaf| rustls::client::verify_server_name(&leaf, name).is_ok())
}

/// Of the leaf only: a chain may hold an expired root that clients do not need.
fn validity(key: &CertifiedKey) -> Option<RangeInclusive<SystemTime>> {
    // RFC 5280 §4.1. Only version 3 loads, and its signed part has the validity as its fifth field.
    let signed_part = *Vec::<AnyRef<'_>>::from_der(&key.cert[0]).ok()?.first()?;
    let fields: Vec<AnyRef<'_>> = signed_part.decode_as().ok()?;
    let [start, end]: [AnyRef<'_>; 2] = fields.get(4)?.decode_as().ok()?;
    let read = |time: AnyRef<'_>| {
        let since_1970 = match time.decode_as::<UtcTime>() {
            Ok(time) => time.to_unix_duration(),
            Err(_) => time.decode_as::<GeneralizedTime>().ok()?.to_unix_duration(),
        };
        Some(UNIX_EPOCH + since_1970)
    };
    Some(read(start)?..=read(end)?)
}

fn why_out_of_date(key: &CertifiedKey) -> Option<String> {
    let (start, end) = validity(key)?.into_inner();
    let text = humantime::format_rfc3339_seconds;
    let now = SystemTime::now();
    if now > end {
        Some(format!("expired at {}", text(end)))
    } else if now + CLOCK_SKEW < start {
        Some(format!("is not valid before {}", text(start)))
    } else {
        None
    }
}

fn load_all(files: &[Certificate]) -> anyhow::Result<Vec<Arc<CertifiedKey>>> {
    files.iter().map(load_certificate).collect()
}

fn load_certificate(files: &Certificate) -> anyhow::Result<Arc<CertifiedKey>> {
    let read = |path: &Path| {
        read_limited(path, MAX_PEM_BYTES)
            .with_context(|| format!("{} cannot be read", path.display()))
    };
    let chain = certificates(&read(&files.certificate)?)
        .with_context(|| files.certificate.display().to_string())?;
    let key = PrivateKeyDer::from_pem_slice(without_bom(&read(&files.key)?)).map_err(|_| {
        anyhow!(
            "{} holds no private key in PEM, or it is encrypted",
            files.key.display()
        )
    })?;
    let key_file = files.key.display();
    let certificate_file = files.certificate.display();
    match CertifiedKey::from_der(chain, key, &provider()) {
        Ok(pair) => Ok(pair.into()),
        Err(rustls::Error::InconsistentKeys(_)) => {
            bail!("{key_file} is not the key of {certificate_file}")
        }
        Err(rustls::Error::InvalidCertificate(error)) => {
            bail!("{certificate_file} is not a usable X.509 v3 certificate: {error}")
        }
        Err(_) => bail!(
            "{key_file} holds a kind of key that is not supported; use P-256, P-384, Ed25519, or \
             RSA of 2,048 to 4,096 bits"
        ),
    }
}

fn without_bom(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
}

fn certificates(pem: &[u8]) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_slice_iter(without_bom(pem)).collect::<Result<Vec<_>, _>>() {
        Ok(chain) if !chain.is_empty() => Ok(chain),
        _ => bail!("it holds no certificate in PEM"),
    }
}

/// Trusts the roots in `pem`, or else the system's.
pub fn trusting(pem: Option<&[u8]>) -> anyhow::Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match pem {
        Some(pem) => certificates(pem)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    ensure!(!roots.is_empty(), "there is no usable root certificate");
    Ok(client_builder()
        .with_root_certificates(roots)
        .with_no_client_auth())
}

/// How to verify `backend`, and the name to expect. Gives nothing if it is not encrypted.
pub fn to_backend(backend: &Backend) -> Option<(Arc<ClientConfig>, String)> {
    let (name, _) = backend.key.tls.as_ref()?;
    let mut config = backend.trust.clone()?.downcast::<ClientConfig>().ok()?;
    if backend.key.transport == BackendTransport::Https {
        Arc::make_mut(&mut config).alpn_protocols = vec![b"h2".into()];
    }
    Some((config, name.clone()))
}

/// Accepts any certificate. For the proxy's probes of its own listeners and for load tests, never
/// for backends.
pub fn unverified() -> ClientConfig {
    let verifier = Arc::new(AnyCertificate(provider()));
    client_builder()
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_no_client_auth()
}

#[derive(Debug)]
struct AnyCertificate(Arc<CryptoProvider>);

type Verified<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Verified<ServerCertVerified> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        crypto::verify_tls12_signature(
            message,
            leaf,
            signed,
            &self.0.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        crypto::verify_tls13_signature(
            message,
            leaf,
            signed,
            &self.0.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.signature_verification_algorithms.supported_schemes()
    }
}

/// A self-signed certificate and its key, in PEM.
pub fn self_signed(names: &[&str]) -> anyhow::Result<(String, String)> {
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let request =
        rcgen::CertificateParams::new(names.iter().map(ToString::to_string).collect::<Vec<_>>())?;
    Ok((request.self_signed(&key)?.pem(), key.serialize_pem()))
}
