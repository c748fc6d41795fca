//! Certificates that clients would refuse, and keys that cannot be used.

use std::process::Command;

use namegate::client::Target;
use namegate_tests::*;

use crate::takeovers::refused;

fn issue(proxy: &Proxy, from_year: i32, to_year: i32) -> String {
    let key = rcgen::KeyPair::generate().unwrap();
    let mut request = rcgen::CertificateParams::new(["localhost".into()]).unwrap();
    request.not_before = rcgen::date_time_ymd(from_year, 1, 1);
    request.not_after = rcgen::date_time_ymd(to_year, 1, 1);
    let certificate = request.self_signed(&key).unwrap().pem();
    proxy.write("cert.pem", &certificate);
    proxy.write("key.pem", key.serialize_pem());
    certificate
}

fn is_trusted(proxy: &Proxy, certificate: &str) -> bool {
    let config = namegate::tls::trusting(Some(certificate.as_bytes())).unwrap();
    let target = Target {
        tls: Some((config.into(), "localhost".into())),
        ..proxy.target(Transport::Dot, ACME)
    };
    Client::try_connect(&target).is_some()
}

#[test]
fn a_certificate_that_is_out_of_date_fails_check_and_replaces_no_good_one() {
    let backend = Backend::start("main");
    for (from, to, why) in [
        (2020, 2021, "cert.pem expired at 2021-01-01"),
        (3000, 3001, "cert.pem is not valid before 3000-01-01"),
    ] {
        let mut proxy = Proxy::start(&two_tenants(&backend));
        let good = read(proxy.path("cert.pem"));
        let expiry = |proxy: &Proxy| proxy.metric("certificate_expiry_timestamp_seconds", "");
        let good_expiry = expiry(&proxy);
        issue(&proxy, from, to);
        assert_has(&proxy.cli("check").exits(2).stderr, &[why]);
        proxy.process().signal(Signal::HUP);
        eventually("it complains", || proxy.log().contains(why));
        assert_eq!(proxy.metric("certificate_reload_failed", ""), 1);
        assert_eq!(expiry(&proxy), good_expiry);
        let log = refused(
            &mut proxy,
            Command::new(binary()).args(["run", "--takeover"]),
        );
        assert_has(&log, &[why]);
        assert!(is_trusted(&proxy, &good));

        // With no better one it still starts, and a renewal mends it.
        proxy.restart();
        assert_eq!(proxy.ask(ACME, "a.test").rcode(), NOERROR);
        eventually("it warns", || proxy.log().contains("clients will refuse"));
        let renewed = issue(&proxy, 2020, 3000);
        proxy.process().signal(Signal::HUP);
        eventually("the new one serves", || is_trusted(&proxy, &renewed));
        assert_eq!(proxy.metric("certificate_reload_failed", ""), 0);
        assert_eq!(expiry(&proxy), 32_503_680_000, "the year 3000");
    }
}

#[test]
fn a_key_of_an_unsupported_kind_is_told_from_the_wrong_key() {
    let proxy = Proxy::prepare("# rules", &json!({}));
    proxy.write("key.pem", namegate::tls::self_signed(&["other"]).unwrap().1);
    assert_has(&proxy.cli("check").exits(2).stderr, &["is not the key of"]);
    let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-521 -nodes -subj /CN=a \
                     -keyout key.pem -out cert.pem";
    run(Command::new("openssl")
        .args(arguments.split(' '))
        .current_dir(proxy.path("")))
    .ok();
    assert_has(
        &proxy.cli("check").exits(2).stderr,
        &["key.pem holds a kind of key that is not supported", "P-256"],
    );
}
