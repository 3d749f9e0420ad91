from rljob.cli import main

main()
