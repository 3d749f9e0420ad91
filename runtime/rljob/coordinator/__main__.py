from rljob.coordinator.main import main

main()
