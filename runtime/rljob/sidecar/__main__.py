from rljob.sidecar.main import main

main()
