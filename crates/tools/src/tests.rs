use aforge_core::{Band, Digest, Ending, Event, Operation, Tier};
use aforge_engine::Folders;
use serde_json::json;

use super::*;
use crate::call::Worked;

#[test]
fn a_panic_in_a_tool_ends_one_call_and_leaves_an_outcome() {
    let home = tempfile::TempDir::new().unwrap();
    let project = home.path().join("project");
    std::fs::create_dir(&project).unwrap();
    std::fs::write(project.join("note.txt"), "still here").unwrap();
    let folders = Folders::all_in(&home.path().join("state"), home.path());
    let engine = Engine::new(folders, Some(Tier::Uncontained), &aforge_integrations::BuiltIn);
    let tools = Tools::new(&engine, &project, ToolsOptions::local(Choice::default())).unwrap();
    let caller = Caller::local("tester", Band::Full).unwrap();

    let read = run(async {
        let panicking = tools.blocking(caller.clone(), |call| {
            let operation =
                Operation::Tool { name: "read".to_owned(), steps: Vec::new(), input: Digest::of_bytes(&[]) };
            call.carry_out(call.request(operation), |_, _| -> Result<Worked, ToolError> { panic!("a fault in a tool") })
        });
        assert!(matches!(panicking.await, Err(ToolError::Internal(_))));
        tools.call(caller, "read", json!({"path": "note.txt"})).await
    });

    assert_eq!(read.unwrap().to_json()["content"], "still here");
    let mut endings = Vec::new();
    let note_ending = |_, receipt: aforge_core::Receipt| {
        if let Event::Outcome { outcome, .. } = receipt.event {
            endings.push(outcome.ending);
        }
        Ok(true)
    };
    engine.vault().unwrap().each_before(i64::MAX, note_ending).unwrap();
    assert!(
        matches!(&endings[..], [Ending::Exited(0), Ending::Failed(cause)] if cause.contains("abandoned")),
        "{endings:?}"
    );
}
