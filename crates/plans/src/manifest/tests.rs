use super::*;

#[test]
fn toml_as_people_save_it_is_the_same_plan_as_its_json() {
    let toml = "\u{feff}\r\n[[step]]\r\nname = 'Make it'\r\nrun = '''\r\nx\r\ny'''\r\n[[step]]\r\nname = 'b'\r\nrun = 'echo ${OUT_MAKE_IT}'";
    let json = r#"{"steps": [{"name": "Make it", "run": "x\ny"}, {"name": "b", "command": "echo ${OUT_MAKE_IT}"}]}"#;
    let [toml, json] = [toml, json].map(|text| Plan::parse(text).unwrap());
    assert_eq!(serde_json::json!(toml.manifest), serde_json::json!(json.manifest));
    let links: Vec<_> = toml.steps().iter().map(|step| (step.after.as_slice(), step.is_output_named)).collect();
    assert_eq!(links, [([].as_slice(), true), (&[0], false)]);
}

#[test]
fn each_flaw_is_named() {
    let many = (0..=MAX_STEPS).map(|place| format!("{{name='s{place}',run='x'}},")).collect::<String>();
    let cases = [
        ("", "no steps"),
        (many.as_str(), "1001 steps"),
        ("{run='x'}", "step 1 has no `name`"),
        ("{name='a'}", "just one of"),
        ("{name='a',run='x',agent='y'}", "just one of"),
        ("{name='a',run='x'},{name='A',run='x'}", "two steps"),
        ("{name='a',run='x',needs=['z']}", "needs \"z\""),
        ("{name='a',run='echo $OUT_Z'}", "$OUT_Z"),
        ("{name='a',run='echo $OUT_A'}", "a needs a"),
        (
            "{name='z',run='x',needs=['a']},{name='a',run='x',needs=['b']},{name='b',run='$OUT_A'}",
            ": a needs b needs a",
        ),
        ("{name='a',run='x',retry=21}", "limit of 20"),
        ("{name='a',run='x',timeout=0}", "`timeout`"),
        ("{name='a',run='x',timeout='soon'}", "`timeout`"),
        ("\n{name='a',rn='x'}", "line 2: unknown field `rn`"),
    ];
    for (steps, flaw) in cases {
        let found = Plan::parse(&format!("step = [{steps}]")).unwrap_err().to_string();
        assert!(found.contains(flaw), "{flaw}: {found}");
    }
    let sound = "step = [{name='a', run='OUT_DIR=x; ls $OUT_DIR', rollback='rm $OUT_A', timeout='2m'}]";
    assert_eq!(Plan::parse(sound).unwrap().steps().first().and_then(Step::time_limit), Some(Duration::from_secs(120)));
}
