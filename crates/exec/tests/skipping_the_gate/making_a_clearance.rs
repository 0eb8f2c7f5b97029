fn engine(genuine: aforge_exec::Authorized, action: Box<aforge_core::Action>) -> aforge_exec::Authorized {
    aforge_exec::Authorized { action, ..genuine }
}

fn main() {}
