//! Certificates for the listeners, and trust for backends.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use arc_swap::ArcSwap;
use hashbrown::HashMap;
use namegate_core::client::Transport;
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
pub struct Certificates(ArcSwap<Vec<Arc<CertifiedKey>>>);

impl Certificates {
    pub fn load(settings: &Tls) -> anyhow::Result<Self> {
        let certificates = Self(ArcSwap::default());
        certificates.reload(settings)?;
        Ok(certificates)
    }

    /// Keeps the old ones unless all the new ones load.
    pub fn reload(&self, settings: &Tls) -> anyhow::Result<()> {
        let mut all = vec![load_certificate(&settings.default_certificate())?];
        for files in &settings.more {
            all.push(load_certificate(files)?);
        }
        self.0.store(Arc::new(all));
        Ok(())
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
        let all = self.0.load();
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
    let pair = CertifiedKey::from_der(chain, key, &provider());
    Ok(pair
        .with_context(|| {
            format!(
                "{} is not the key of {}",
                files.key.display(),
                files.certificate.display()
            )
        })?
        .into())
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
