//! A user's first program: a tagged ping-pong on the embedded card.

use std::error::Error;
use std::time::Duration;

use mlx5_direct::Device;
use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::tagged::{EXACT, TagOptions};

fn main() -> Result<(), Box<dyn Error>> {
    let pd = Device::open_sim(&Fabric::new().add_card(Profile::roce()))?.create_pd()?;
    let mut pool = pd.create_pool(2, 4096)?;
    let mut near = pd.create_tag_endpoint(&TagOptions::default())?;
    let mut far = pd.create_tag_endpoint(&TagOptions::default())?;
    let (mut to_far, mut to_near) = (near.create_peer()?, far.create_peer()?);
    near.connect(to_far, &far.address(to_near)?)?;
    far.connect(to_near, &near.address(to_far)?)?;

    let patience = Duration::from_secs(60);
    for tag in 0..20_u64 {
        far.recv(0, tag, EXACT, pool.take().ok_or("no buffer")?)?;
        let mut message = pool.take().ok_or("no buffer")?;
        message.set(&tag.to_be_bytes())?;
        near.send(0, to_far, tag, message)?;
        drop(near.wait_timeout(patience)?.into_result()?);
        assert_eq!(
            far.wait_timeout(patience)?.into_result()?.data(),
            tag.to_be_bytes()
        );
        (near, far, to_far, to_near) = (far, near, to_near, to_far);
    }
    println!("10 tagged round trips on the software card, from the packages");
    Ok(())
}
