use mlx5_direct::Completion;
use mlx5_direct::verbs::cq::Shown;

fn handle(done: &Completion) -> usize {
    done.data().len()
}

pub fn by_deref(shown: Shown<'_>) -> usize {
    handle(&shown) //~ E0308
}

pub fn its_own_data_has_the_message(shown: Shown<'_>) -> usize {
    shown.data().len()
}
