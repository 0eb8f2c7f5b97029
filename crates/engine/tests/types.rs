#[test]
fn skipping_the_gate_does_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/skipping_the_gate/*.rs");
}
