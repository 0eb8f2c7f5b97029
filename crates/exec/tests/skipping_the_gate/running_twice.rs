fn twice(executor: &aforge_exec::Executor<'_>, cleared: aforge_exec::Cleared) {
    executor.run(cleared.clone(), drop);
    executor.run(cleared, drop);
}

fn main() {}
