fn forge(genuine: aforge_exec::Cleared, action: Box<aforge_core::Action>) -> aforge_exec::Cleared {
    aforge_exec::Cleared { action, ..genuine }
}

fn main() {}
