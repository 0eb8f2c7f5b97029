fn engine(genuine: aforge_engine::Authorized, action: Box<aforge_core::Action>) -> aforge_engine::Authorized {
    aforge_engine::Authorized { action, ..genuine }
}

fn main() {}
