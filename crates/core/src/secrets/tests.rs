use base64::prelude::{BASE64_STANDARD, Engine as _};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

const VALUE: &str = "s3cr/et+va lue&42xyz";

fn secrets() -> Secrets {
    let known =
        [("API_KEY", VALUE), ("LONGER", "prefix-1234-and-more"), ("SHORTER", "prefix-1234"), ("DB", "postgres")];
    Secrets::new(known.map(|(name, value)| Secret::new(name, value, None)).into(), None)
}

fn token() -> String {
    format!("ghp_{}", "a1".repeat(18))
}

fn private_key(line_end: &str) -> String {
    let line = "Zm9v".repeat(16);
    let label = "RSA PRIVATE KEY-----";
    [&format!("-----BEGIN {label}"), &line, &line, "Zm9vYg==", &format!("-----END {label}")].join(line_end)
}

fn feed<'a>(masker: &'a mut StreamMasker, bytes: &[u8]) -> &'a [u8] {
    masker.room(bytes.len()).copy_from_slice(bytes);
    masker.advance(bytes.len())
}

fn streamed(text: &[u8], cuts: &[usize]) -> Vec<u8> {
    let (mut masker, mut out, mut rest) = (StreamMasker::new(secrets()), Vec::new(), text);
    for cut in cuts.iter().chain([&usize::MAX]) {
        let (chunk, later) = rest.split_at((*cut).min(rest.len()));
        out.extend_from_slice(feed(&mut masker, chunk));
        rest = later;
    }
    [out, masker.flush()].concat()
}

#[test]
fn values_and_shapes_are_masked_and_look_alikes_are_not() {
    for (text, masked) in [
        (format!("a={VALUE};"), "a=[masked:API_KEY];"),
        ("k=s3cr%2Fet%2Bva+lue%2642xyz&b".to_owned(), "k=[masked:API_KEY]&b"),
        ("k=s3cr%2fet%2bva%20lue%2642xyz".to_owned(), "k=[masked:API_KEY]"),
        (hex::encode(VALUE), "[masked:API_KEY]"),
        ("prefix-1234-and-more prefix-1234-and".to_owned(), "[masked:LONGER] [masked:SHORTER]-and"),
        (format!("x{}.", token()), "xghp_[masked]."),
        (private_key("\\n").replace("RSA PRIVATE KEY", "K"), ""),
        ("postgres task-0123456789abcdef0123456789abcdef AKIAIOSFODNN7EXAMPLE npm_config_x".to_owned(), ""),
    ] {
        assert_eq!(secrets().mask(&text), if masked.is_empty() { &text } else { masked });
    }
    for line_end in ["\n", "\r\n", "\\n"] {
        assert!(secrets().mask(&private_key(line_end)).contains(&format!("-----{line_end}[masked]{line_end}-----END")));
    }
}

#[test]
fn a_value_is_masked_however_json_escapes_it() {
    let secrets = Secrets::new(vec![Secret::new("PASSWORD", "Grün/8&Xk🔑2m\"Q9", None)], None);
    for escaped in
        [r#"Gr\u00fcn/8&Xk\ud83d\udd112m\"Q9"#, r#"Gr\u00fcn\/8&Xk\ud83d\udd112m\"Q9"#, r#"Grün/8\u0026Xk🔑2m\"Q9"#]
    {
        assert_eq!(secrets.mask(escaped), "[masked:PASSWORD]");
    }
}

#[test]
fn a_key_that_is_written_as_strings_is_masked() {
    for between in ["\",\n  \"", "\\n\" +\n  \"", "\\n'\n  + '", "\",\n+  \"", "\\n\" +\n-  \"", "\",\nk.json:7: \""] {
        let text = format!("key = \"{}\";\n", private_key(between));
        let masked = secrets().mask(&text);
        assert!(!masked.contains("Zm9v") && masked.contains("-----END"), "{masked}");
        assert_eq!(lines_of_keys(text.as_bytes()).first(), Some(&"Zm9v".repeat(16)));
    }
}

#[test]
fn a_key_is_masked_without_the_line_that_begins_it() {
    let (line, end) = ("Zm9v".repeat(16), format!("-----END {}", "PRIVATE KEY-----"));
    for text in [
        format!("@@ -9,4 +9,4 @@ {line}\n {line}\n Zm9vYg==\n {end}\n-port: 1\n+port: 2\n"),
        format!("a.yml-7-  {line}\r\na.yml-8-  Zm9vYg==\r\na.yml:9:  {end}\r\n"),
        format!(" -----BEGIN {}\n-{line}\n-Zm9vYg==\n+{line}\n+Zm9vYw==\n {end}\n", "PRIVATE KEY-----"),
        format!("@@ -5 +5 @@ MC4CAQAwBQYDK2VwBCIEI{}\n", line.get(..43).unwrap()),
    ] {
        assert!(!secrets().mask(&text).contains("Zm9v"), "{}", secrets().mask(&text));
        for cut in 1..text.len() {
            let shown = String::from_utf8(streamed(text.as_bytes(), &[cut])).unwrap();
            assert!(shown.matches("Zm9v").count() < 3, "{cut}: {shown}");
        }
    }
    let public: PublicValues = Box::new(|_| ["Zm9v".repeat(40).into_bytes()].into());
    let certificate = format!("{line}\n-----END CERTIFICATE-----\ncommit {}\n{end}", "a1".repeat(20));
    assert_eq!(secrets().mask(&certificate), certificate);
    assert_eq!(Secrets::new(Vec::new(), Some(public)).find(format!("+{line}\n+{end}").as_bytes()).len(), 0);
}

#[test]
fn base64_is_masked_wherever_the_value_starts_and_the_lines_break() {
    for padding in 0..80 {
        let encoded = BASE64_STANDARD.encode(format!("{}{VALUE}\n", "-".repeat(padding)));
        let lines: Vec<&str> = encoded.as_bytes().chunks(76).map(|line| str::from_utf8(line).unwrap()).collect();
        assert!(secrets().mask(&lines.join("\n")).contains("[masked:API_KEY]"), "{padding}");
    }
}

#[test]
fn only_what_could_begin_a_secret_waits_and_a_pause_gives_away_no_more() {
    let mut masker = StreamMasker::new(secrets());
    assert_eq!(feed(&mut masker, b"Continue? "), b"Continue? ");
    assert_eq!(feed(&mut masker, b"is s3cr/"), b"is ");
    assert_eq!(masker.flush(), b"s3cr/");
    assert_eq!(feed(&mut masker, b"et+va lue&42xyz!"), b"[masked:API_KEY]!");
    assert!(!masker.is_waiting());
}

#[test]
fn what_is_committed_upstream_or_approved_is_left_alone() {
    let public: PublicValues = Box::new(|_| [VALUE.into(), token().as_bytes()[4..].to_vec()].into());
    let spared = Secrets::new(secrets().known().to_vec(), Some(public)).except(|secret| secret.name == "SHORTER");
    let text = format!("{VALUE} {} prefix-1234", token());
    assert_eq!(spared.mask(&text), text);
    assert_eq!(spared.with_public().mask(&text), "[masked:API_KEY] ghp_[masked] prefix-1234");
}

#[test]
fn secrets_are_found_in_each_kind_of_file() {
    for (text, expected) in [
        ("\u{feff}export A_TOKEN='one 1' # note\r\nPORT=3000\r\n\r\n#OLD_KEY=two # x\r\n", "A_TOKEN=one 1,OLD_KEY=two"),
        ("URL=postgres://app:p%40ss@DB:5432/a\nAUTH_URL=https://a.test\nUSE_AUTH=true", "URL=p%40ss@db:5432"),
        ("TWILIO=AC12ab34cd56ef78\nCLIENT_ID=12ab34cd56ef78\nREGION=us-east-1", "TWILIO=AC12ab34cd56ef78"),
        ("KEY=\"one\ntwo\"\nB_KEY=${KEY}\nC_KEY=", "KEY=one\ntwo"),
        ("registry=https://r.test/\n//r.test:8443/npm/:_authToken=abc", "_authToken=abc@r.test:8443"),
        ("machine a.test\n  login me\n  password abc\n", "password=abc@a.test"),
        ("  \"client_secret\": \"a\\\"b\",\n  npmAuthToken: c", "client_secret=a\\\"b,npmAuthToken=c"),
        ("URL=jdbc:mysql://db/app?user=a&password=abc&tls=1", "URL=abc"),
        ("Db__Default=Server=db;User Id=sa;Password=abc;", "Db__Default=abc"),
        ("sshCommand = ssh -o A=b -o StrictHostKeyChecking=accept-new", ""),
        ("DSN=app:abc@tcp(db:3306)/app", "DSN=abc"),
        ("<server><id>a</id><password>abc</password></server>", "password=abc"),
    ] {
        let shown = secrets_in(text, true).into_iter().map(|found| {
            format!(
                "{}={}{}",
                found.name,
                text.get(found.range).unwrap(),
                found.host.map(|host| format!("@{host}")).unwrap_or_default()
            )
        });
        assert_eq!(shown.collect::<Vec<_>>().join(","), expected);
    }
}

#[test]
fn a_mask_is_restored_only_under_its_own_variable() {
    let old = format!("API_KEY={VALUE}\nhub: {}\n", token());
    let new = "PORT=1\nexport API_KEY=\"[masked:API_KEY]\"\nhub: ghp_[masked]\nCOPY=[masked:API_KEY]\n";
    let expected = format!("PORT=1\nexport API_KEY=\"{VALUE}\"\nhub: {}\nCOPY=[masked:API_KEY]\n", token());
    assert_eq!(secrets().restore(&old, new), Restored::Text(expected));
    assert_eq!(secrets().restore(&old, "OTHER=[masked:API_KEY]"), Restored::Lost("API_KEY".to_owned()));
    assert_eq!(secrets().restore("notes", "API_KEY=[masked:API_KEY]"), Restored::Unchanged);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 1000, ..Config::default() })]

    #[test]
    fn a_stream_is_masked_alike_however_it_is_cut(
        pieces in prop::collection::vec(0..12_usize, 0..12),
        cuts in prop::collection::vec(0..40_usize, 0..60),
    ) {
        let (token, key, encoded) = (token(), private_key("\n"), hex::encode(VALUE));
        let stock = [VALUE, &token, &key, &encoded, "prefix-1234", "-and-more", " s3cr", "\n", "é ", "\x1b[01;31m", "s3cr/et\x1b[m\x1b[K+va lue&42xyz", "s3cr/et+va lue&42x"];
        let text: String = pieces.iter().map(|piece| stock[*piece]).collect();
        prop_assert_eq!(String::from_utf8(streamed(text.as_bytes(), &cuts)).unwrap(), secrets().mask(&text));
    }

    #[test]
    fn bytes_with_no_secret_pass_unchanged(
        bytes in prop::collection::vec(any::<u8>(), 0..3000),
        cuts in prop::collection::vec(0..200_usize, 0..30),
    ) {
        prop_assert_eq!(streamed(&bytes, &cuts), bytes);
    }
}
