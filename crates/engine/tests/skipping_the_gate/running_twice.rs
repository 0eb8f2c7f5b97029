fn twice(executor: &aforge_exec::Executor<'_>, authorized: aforge_exec::Authorized) {
    executor.run(authorized.clone(), drop);
    executor.run(authorized, drop);
}

fn main() {}
